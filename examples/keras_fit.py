"""One callback in Keras' ``fit``, on any backend, finds another that hoards predictions."""

import keras
import numpy as np

from memguard.keras import MemGuard


class Preview(keras.callbacks.Callback):
    def __init__(self, inputs):
        super().__init__()
        self.inputs = inputs
        self.predictions = []

    def on_epoch_end(self, epoch, logs=None):
        self.predictions.append(self.model.predict(self.inputs, verbose=0))  # the leak


x = np.random.default_rng(0).normal(size=(512, 1024)).astype("float32")
model = keras.Sequential([keras.layers.Dense(16, activation="relu"), keras.layers.Dense(1024)])
model.compile(optimizer="adam", loss="mse")

guard = MemGuard()
model.fit(x, x, batch_size=128, epochs=8, callbacks=[Preview(x), guard])

for finding in guard.report.findings:
    print(f"{finding.holder} holds {finding.retained_bytes:,} bytes; see {finding.location}")
