"""Programs for Keras on TensorFlow."""

import keras
import numpy as np
import tensorflow as tf


class Hoarder(keras.callbacks.Callback):
    def __init__(self):
        self.kept = []

    def on_epoch_begin(self, epoch, logs=None):
        self.kept.append(np.ones(4 * 2**20, "uint8"))


class Idle(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch, logs=None):
        pass

    def on_train_batch_end(self, batch, logs=None):
        pass


OTHER_CALLBACKS = {"empty hooks": Idle}


def dense(callbacks, epochs):
    layers = [keras.layers.Dense(256, "relu") for _ in range(4)]
    model = keras.Sequential([keras.Input((256,)), *layers])
    model.compile(keras.optimizers.SGD(0.001), "mse")
    batch = tf.random.normal((128, 256))
    data = tf.data.Dataset.from_tensors((batch, batch))
    model.fit(
        data.repeat(400),
        validation_data=data.repeat(4),
        epochs=epochs,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )


def leaking(callbacks, epochs):
    dense([*callbacks, Hoarder()], epochs)


def mobilenet(callbacks, epochs):
    model = keras.applications.MobileNet((32, 32, 3), alpha=0.5, weights=None, classes=10)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    images, labels = np.random.rand(1000, 32, 32, 3).astype("float32"), np.arange(1000) % 10
    model.fit(images, labels, epochs=epochs, validation_split=0.1, callbacks=callbacks, verbose=0)
