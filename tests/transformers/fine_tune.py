"""A tiny run of the real Trainer. Its argument is a job in JSON."""

import json
import sys

import torch
import transformers

from memguard.transformers import MemGuard
from tests.restart.native import JOB, leak

kept, logged = [], []


def keep(hook):
    if JOB.get("leak") == hook:
        kept.append(torch.ones(2**19))


class Hooks(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        keep("step")
        if not JOB.get("leaks_in_evaluation"):
            leak()

    def on_prediction_step(self, *_, **__):
        if JOB.get("leaks_in_evaluation"):
            leak()

    def on_save(self, *_, **__):
        keep("save")

    def on_log(self, *_, logs, **__):
        if "memguard/leaks" in logs:
            logged.append(logs["memguard/leaks"])

    def on_train_end(self, *_, **__):
        logged.append("closed")


def compute_metrics(_):
    keep("evaluation")
    return {"score": -abs(trainer.state.epoch - 2)}


def mask(rows):
    x = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": x * (torch.rand(x.shape) > 0.2), "labels": x}


transformers.set_seed(0)
rows = [{"input_ids": x, "labels": x} for x in torch.randint(50, (JOB.get("rows", 32), 4))]
config = transformers.GPT2Config(
    vocab_size=JOB.get("words", 50), n_positions=4, n_embd=8, n_layer=1, n_head=1
)
model = transformers.GPT2LMHeadModel(config)
options = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "save_strategy": "no"}
options |= {"report_to": [], "use_cpu": True, "disable_tqdm": True, **JOB.get("arguments", {})}
trainer = transformers.Trainer(
    model,
    transformers.TrainingArguments("out", **options),
    train_dataset=rows,
    eval_dataset={"a": rows[:2], "b": rows[:2]}
    if JOB.get("two_sets")
    else rows[: JOB.get("held_out", 2)],
    data_collator=mask if JOB.get("masks") else None,
    compute_metrics=compute_metrics,
    callbacks=[Hooks()],
)
trainer.add_callback(MemGuard(log_dir="run", **JOB.get("guard", {})))
trainer.train()
weights = sum(parameter.double().sum().item() for parameter in model.parameters())
best = trainer.state.best_model_checkpoint
sys.stdout.write(json.dumps([weights, trainer.state.global_step, logged, best]) + "\n")
