"""The benchmark's models, each with the view of Fashion-MNIST that it takes."""

import os

import numpy as np

if os.environ.get("KERAS_BACKEND") == "jax":  # In the process of that contender.
    import keras
else:
    import tensorflow as tf

    keras = tf.keras
layers = keras.layers
TOKENS, VOCABULARY, USERS, ITEMS = 49, 4900, 100_000, 2000


def dense():
    return keras.Sequential([keras.Input((49,)), layers.Dense(64, activation="relu"), layers.Dense(10)])


def mlp():
    hidden = [layers.Dense(units, activation="relu") for units in (256, 128, 100)]
    return keras.Sequential([keras.Input((784,)), *hidden, layers.Dense(10)])


def lstm():
    return keras.Sequential([keras.Input((28, 28)), layers.LSTM(64), layers.Dense(10)])


def attending(inputs, x):
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, activation="relu")(x)))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling1D()(x)))


def attention():
    return attending(inputs := keras.Input((28, 28)), layers.Dense(64)(inputs))


def convolutions():
    blocks = [layer for n in (32, 64) for layer in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPooling2D())]
    return keras.Sequential([keras.Input((28, 28, 1)), *blocks, layers.Flatten(), layers.Dense(10)])


def mobilenet():
    return keras.applications.MobileNetV2((32, 32, 3), 0.35, weights=None, classes=10, classifier_activation=None)


def normalised(x, filters, size=3, strides=1):
    return layers.BatchNormalization()(layers.Conv2D(filters, size, strides, "same", use_bias=False)(x))


def resnet():
    x = layers.ReLU()(normalised(inputs := keras.Input((28, 28, 1)), 16))
    for filters, strides in ((16, 1), (32, 2), (64, 2)):
        shortcut = x if strides == 1 else normalised(x, filters, 1, strides)
        x = layers.ReLU()(shortcut + normalised(layers.ReLU()(normalised(x, filters, 3, strides)), filters))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def unet():
    def block(x, filters):
        for _ in range(2):
            x = layers.ReLU()(normalised(x, filters))
        return x

    x, skips = (inputs := keras.Input((28, 28, 1))), []
    for filters in (8, 16):
        skips.append(block(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = block(x, 32)
    for filters in (16, 8):
        x = block(layers.Concatenate()([layers.Conv2DTranspose(filters, 2, 2)(x), skips.pop()]), filters)
    return keras.Model(inputs, layers.Conv2D(11, 1)(x))


def transformer():
    return attending(inputs := keras.Input((TOKENS,), dtype="int32"), layers.Embedding(VOCABULARY, 64)(inputs))


def text_lstm():
    inputs = keras.Input((TOKENS,), dtype="int32")
    return keras.Sequential([inputs, layers.Embedding(VOCABULARY, 64), layers.LSTM(64), layers.Dense(10)])


def recommender():
    inputs = keras.Input((2,), dtype="int32")
    both = layers.Concatenate()([layers.Embedding(n, 32)(inputs[:, at]) for at, n in enumerate((USERS, ITEMS))])
    return keras.Model(inputs, layers.Dense(10)(layers.Dense(64, activation="relu")(both)))


def patches(x):
    return x.reshape(-1, 7, 4, 7, 4).mean(axis=(2, 4)).reshape(-1, 49)


def as_tokens(x):
    """A word for each patch, by its place and brightness."""
    return (np.arange(TOKENS) * 100 + patches(x) * 99).astype("int32")


def as_ids(x):
    users, items = as_tokens(x)[:, 20:30] @ 7 ** np.arange(10) % USERS, x.sum(axis=(1, 2)) % ITEMS
    return np.stack([users, items], axis=1).astype("int32")


MODELS = {
    "resnet": (resnet, lambda x: x[..., None]),
    "unet": (unet, lambda x: x[..., None]),
    "transformer": (transformer, as_tokens),
    "text_lstm": (text_lstm, as_tokens),
    "recommender": (recommender, as_ids),
    "mobilenet": (mobilenet, lambda x: np.repeat(np.pad(x, ((0, 0), (2, 2), (2, 2)))[..., None], 3, axis=-1)),
    "dense": (dense, patches),
    "mlp": (mlp, lambda x: x.reshape(-1, 784)),
    "lstm": (lstm, lambda x: x),
    "attention": (attention, lambda x: x),
    "convolutions": (convolutions, lambda x: x[..., None]),
}
REALISTIC, SMALL = list(MODELS)[:6], list(MODELS)[5:]


def build(name):
    """The same initial weights at each call."""
    keras.utils.set_random_seed(0)
    return MODELS[name][0]()


def data(name, images, labels):
    """The U-Net gives each bright pixel the image's class."""
    targets = np.where(images > 0.1, labels[:, None, None] + 1, 0).astype("int32") if name == "unet" else labels
    return MODELS[name][1](images), targets


def loss():
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
