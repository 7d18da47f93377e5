"""Keras models with a planted native leak. Run as a script, it prints what the search finds."""

import ctypes
import dataclasses
import hashlib
import importlib
import json
import sys

import numpy as np

from memguard.measure.layers import find_leaking_layer

LEAK = 64 * 1024
TOKENS = np.random.default_rng(0).integers(10, size=(32, 5), dtype="int32")

libc = ctypes.CDLL(None)
keras = importlib.import_module(sys.argv[1])
backend = keras.backend.backend()
layers = keras.layers


def leak(*_):
    libc.malloc(LEAK)
    return np.float32(0)


class Leaky(layers.Layer):
    """Leaks where the model runs: with TensorFlow, only inside a graph."""

    def call(self, x):
        if backend == "jax":
            sys.modules["jax"].debug.callback(leak)
        elif backend == "torch":
            leak()
        elif not (tf := sys.modules["tensorflow"]).executing_eagerly():
            x += tf.reshape(tf.numpy_function(leak, [], tf.float32), ())
        return x


class Block(layers.Layer):
    def __init__(self, last):
        super().__init__()
        self.parts = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.3), last]
        self.through_closure = lambda x, training: self.parts[1](x, training=training)

    def call(self, x, training=False):
        x = self.through_closure(self.parts[0](x), training)
        return self.parts[3](self.parts[2](x, training=training))


class Subclassed(keras.Model):
    def __init__(self, last):
        super().__init__()
        self.embed = layers.Embedding(10, 4)
        self.block = Block(last)
        self.pool = layers.GlobalAveragePooling1D()

    def call(self, x, training=False):
        return self.pool(self.block(self.embed(x), training=training))


def functional(last, inputs):
    inner = keras.Sequential([layers.GaussianNoise(0.1), last], name="inner")
    return keras.Model(inputs, layers.Add()([inputs, inner(inputs)]))


def search(model):
    return dataclasses.asdict(find_leaking_layer(model, training=True))


def built(model):
    model(TOKENS)
    return model


def fit(*, inspect):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model, found = Subclassed(functional(layers.ReLU(), keras.Input((5, 4)))), {}

    class Inspect(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if inspect and batch == 2:
                found.update(search(self.model))

    model.compile("sgd", "mse", jit_compile=backend == "jax")
    model.fit(TOKENS, np.ones((32, 4), "float32"), batch_size=8, callbacks=[Inspect()], verbose=0)
    weights = hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest()
    afterwards = layers.Dense(2)
    afterwards.build((None, 2))
    state = [weights, afterwards.name, afterwards.get_weights()[0].tolist(), np.random.rand()]
    return {"search": found, "state": state}


if __name__ == "__main__":
    results = {
        "functional": search(functional(Leaky(name="last"), keras.Input((4,)))),
        "subclassed": search(built(Subclassed(Leaky()))),
        "inspected": fit(inspect=True),
        "bare": fit(inspect=False),
    }
    print(json.dumps(results))
