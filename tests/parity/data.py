"""Seeded data, and its cutting into batches."""

import numpy as np
import tensorflow as tf

# Uneven, so that a mean over batches is not the mean over samples.
TRAIN_SIZES, VAL_SIZES = (7, 4), (6,)
SAMPLES = sum(TRAIN_SIZES + VAL_SIZES)


def normal(*shape, seed=0):
    return np.random.RandomState(seed).normal(size=shape).astype("float32")


def uniform(*shape, seed=1):
    return np.random.RandomState(seed).uniform(0.1, 0.9, shape).astype("float32")


def labels(*shape, classes=3, seed=2):
    return np.random.RandomState(seed).randint(classes, size=shape).astype("int32")


def sample_weights(*shape):
    return 3 * uniform(*shape, seed=3)


def split(data, train_sizes=TRAIN_SIZES, val_sizes=VAL_SIZES):
    """The training and the validation batches of `(x, y)` or `(x, y, sample_weight)`, each possibly nested."""
    ends = np.cumsum([*train_sizes, *val_sizes])
    batches = [rows(data, slice(start, end)) for start, end in zip([0, *ends], ends, strict=False)]
    return batches[: len(train_sizes)], batches[len(train_sizes) :]


def rows(data, which):
    return tf.nest.map_structure(lambda leaf: leaf[which], data)


def joined(batches):
    return tf.nest.map_structure(lambda *leaves: np.concatenate(leaves), *batches)
