"""A Lightning script that changes nothing but what a checkpoint holds."""

import json

import memguard.lightning
from tests.lightning.tiny import Model, digest, loader, make_trainer
from tests.restart.native import JOB, leak


class Leaks(Model):
    def during_training(self, loss):
        leak()


model, guard = Leaks(), memguard.lightning.MemGuard(on_limit="restart")
trainer = make_trainer(guard, max_epochs=JOB.get("epochs", 8))
trainer.fit(model, loader(JOB.get("batches", 10), shuffle=True))
print(json.dumps([digest(model.state_dict().values()), trainer.global_step]))
