"""Run each Keras fit in a fresh process, so that whatever it leaks dies with it.

This is the remedy for memory that nothing inside a process can free, such as XLA's cache of
compiled models. The price is one import of Keras per fit.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import psutil


def fit(width):
    # Imported here, so that the parent never loads a framework or claims a GPU.
    import keras
    import numpy as np

    from memguard.keras import MemGuard

    x = np.random.default_rng(0).normal(size=(256, 32)).astype("float32")
    model = keras.Sequential([keras.layers.Dense(width, activation="relu"), keras.layers.Dense(32)])
    model.compile(optimizer="adam", loss="mse", jit_compile=True)
    history = model.fit(x, x, epochs=8, verbose=0, callbacks=[MemGuard()])
    return history.history["loss"][-1], footprint()  # return scores or paths, never the model


def in_fresh_process(function, *arguments):
    """Return the function's result or raise its exception, and raise too if it is killed."""
    spawn = multiprocessing.get_context("spawn")  # a fork would inherit the parent's memory
    with ProcessPoolExecutor(max_workers=1, mp_context=spawn) as pool:
        return pool.submit(function, *arguments).result()


def footprint():
    return f"process {os.getpid()} holds {psutil.Process().memory_info().rss / 2**20:.1f} MiB"


if __name__ == "__main__":
    for width in (16, 32, 64):
        loss, child = in_fresh_process(fit, width)
        print(f"width {width}: loss {loss:.3f}; fit {child}, parent {footprint()}")
