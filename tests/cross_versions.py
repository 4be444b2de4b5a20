"""Weights files between TensorFlow versions, for .ci/run: python -m tests.cross_versions write|read FOLDER."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import tftrain
from tests.helpers import keras, layers, samples
from tftrain.compat import KERAS_3


def build(seed):
    inner = [layers.Conv1D(4, 1), layers.BatchNormalization(), layers.LSTM(4, return_sequences=True), layers.GRU(4)]
    backbone = keras.Sequential([keras.Input((2, 2)), *inner], name="backbone")
    model = keras.Sequential([keras.Input((2, 2)), backbone, layers.Dense(2, name="head")])
    random = np.random.RandomState(seed)
    model.set_weights([random.uniform(0.05, 0.5, value.shape) for value in model.get_weights()])
    return model


def main(action, folder):
    x, saved = samples()[0].reshape(-1, 2, 2), build(0)
    expected = np.array(saved(x))
    if action == "write":
        tftrain.save_weights(saved, folder / f"{tf.__version__}-{KERAS_3}.h5")
        saved.layers[0].layers[0].trainable = False
        tftrain.save_weights(saved, folder / f"{tf.__version__}-{KERAS_3}-frozen.h5")
        return
    paths = sorted(folder.glob("*.h5"))
    assert len(paths) > 2
    for path in paths:
        for load in [tftrain.load_weights, *[keras.Model.load_weights] * ("frozen" not in path.name)]:
            for by_name in (False, True):
                model = build(1)
                load(model, str(path), by_name=by_name)
                np.testing.assert_allclose(model(x), expected, atol=1e-6, err_msg=str(path))
    print(f"TensorFlow {tf.__version__} read {len(paths)} files.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
