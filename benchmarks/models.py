"""The six benchmark models, each with the view of Fashion-MNIST that it takes."""

import numpy as np
import tensorflow as tf

keras = tf.keras
layers = keras.layers


def dense():
    return keras.Sequential([keras.Input((49,)), layers.Dense(64, activation="relu"), layers.Dense(10)])


def mlp():
    hidden = [layers.Dense(units, activation="relu") for units in (256, 128, 100)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def lstm():
    return keras.Sequential([keras.Input((28, 28)), layers.LSTM(64), layers.Dense(10)])


def attention():
    inputs = keras.Input((28, 28))
    x = layers.Dense(64)(inputs)
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, activation="relu")(x)))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def convolutions():
    blocks = [layer for n in (32, 64) for layer in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D())]
    return keras.Sequential([keras.Input((28, 28, 1)), *blocks, layers.Flatten(), layers.Dense(10)])


def mobilenet():
    return keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classes=10, classifier_activation=None)


MODELS = {
    "dense": (dense, lambda x: x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49)),
    "mlp": (mlp, lambda x: x.reshape(-1, 784)),
    "lstm": (lstm, lambda x: x),
    "attention": (attention, lambda x: x),
    "convolutions": (convolutions, lambda x: x[..., None]),
    "mobilenet": (mobilenet, lambda x: np.repeat(np.pad(x, ((0, 0), (2, 2), (2, 2)))[..., None], 3, axis=-1)),
}


def build(name):
    """The same initial weights at each call."""
    keras.utils.set_random_seed(0)
    return MODELS[name][0]()


def loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
