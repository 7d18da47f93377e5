"""Settings come from a YAML file, which here lets memguard drop what lightning_fit.py leaks.

A ``MemGuard()`` with no arguments reads the file that ``$MEMGUARD_CONFIG`` names.
"""

from pathlib import Path

import lightning as L
from lightning_fit import Autoencoder, loader

from memguard.lightning import MemGuard

guard = MemGuard(Path(__file__).with_name("memguard.yaml"))
model = Autoencoder()
trainer = L.Trainer(max_epochs=12, callbacks=[guard], logger=False, enable_checkpointing=False)
trainer.fit(model, loader(), loader())

print(guard.report)
