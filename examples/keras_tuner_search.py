"""In a KerasTuner search no single fit leaks, but every trial's ``History`` is kept.

A ``History`` refers to its model. The tuner trains with deep copies of the callbacks, and the
``MemGuard`` that you passed in still reports on them all.
"""

import tempfile

import keras
import keras_tuner
import numpy as np

from memguard.keras import MemGuard


class Autoencoder(keras_tuner.HyperModel):
    def __init__(self):
        super().__init__()
        self.histories = []

    def build(self, hp):
        rate = hp.Float("learning_rate", 1e-4, 1e-2, sampling="log")
        model = keras.Sequential([keras.Input([512]), keras.layers.Dense(512)])
        model.compile(optimizer=keras.optimizers.Adam(rate), loss="mse")
        return model

    def fit(self, hp, model, *args, **kwargs):
        history = model.fit(*args, **kwargs)
        self.histories.append(history)  # the leak: history.history has the curves alone
        return history


x = np.random.default_rng(0).normal(size=(256, 512)).astype("float32")
guard = MemGuard()

with tempfile.TemporaryDirectory() as folder:
    tuner = keras_tuner.RandomSearch(Autoencoder(), "loss", max_trials=8, seed=0, directory=folder)
    tuner.search(x, x, epochs=2, verbose=0, callbacks=[guard])
    print(f"best learning rate: {tuner.get_best_hyperparameters()[0]['learning_rate']:.4f}")

print(guard.report)
