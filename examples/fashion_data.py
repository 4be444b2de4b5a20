"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from Debian's package if it is installed."""

import gzip
from pathlib import Path

import numpy as np

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def load():
    """(train images, labels), (test images, labels). Images are float32 in [0, 1], of shape (28, 28)."""
    if DEBIAN.is_dir():
        parts = [(_read(part, "images-idx3", 16), _read(part, "labels-idx1", 8)) for part in ("train", "t10k")]
    else:
        import tensorflow as tf

        parts = tf.keras.datasets.fashion_mnist.load_data()
    return [(x.reshape(-1, 28, 28).astype("float32") / 255, y.astype("int32")) for x, y in parts]


def _read(part, kind, header_bytes):
    content = gzip.decompress((DEBIAN / f"{part}-{kind}-ubyte.gz").read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes)
