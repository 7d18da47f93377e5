"""A Keras script with an unbuilt model, dropout, and callbacks that remember."""

import hashlib
import json
from pathlib import Path

import keras
import numpy as np

import memguard.keras
from tests.restart.native import JOB, leak


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        layers = keras.layers
        self.stack = [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.3)]

    def call(self, x, training=False):
        return self.stack[2](self.stack[1](self.stack[0](x), training=training), training=training)


keras.utils.set_random_seed(0)
model = Net()
model.compile("adam", "mse")
x = np.random.default_rng(0).normal(size=(16 * JOB.get("batches", 10), 8)).astype("float32")
callbacks = [
    keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: leak()),
    keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=3, min_delta=1e9),
    keras.callbacks.EarlyStopping("loss", min_delta=1e9, patience=8, restore_best_weights=True),
    keras.callbacks.CSVLogger("log.csv"),
    memguard.keras.MemGuard(on_limit="restart"),
]
history = model.fit(x, x, 16, epochs=30, verbose=0, callbacks=callbacks)
weights = hashlib.sha256(b"".join(each.tobytes() for each in model.get_weights())).hexdigest()
print(json.dumps([weights, history.epoch, len(Path("log.csv").read_text().splitlines())]))
