"""For each deliberate difference, a run in which it shows."""

import numpy as np
import tensorflow as tf

from tests.parity import data
from tests.parity.kinds.optimizers import ROWS, setup_with
from tests.parity.records import Case, Kind, Pack, Part, Setup, Way
from tftrain.compat import keras

layers, optimizers = keras.layers, keras.optimizers
WAYS = Way(), Way("fit_one_epoch", "eager")


def joined_graphs():
    """A batch's `x` has a row for each node, and its `y` one for each graph."""
    nodes, owners = keras.Input((3,)), keras.Input((), dtype="int32")
    pooled = layers.Lambda(lambda pair: tf.math.segment_mean(*pair), output_shape=(3,))([nodes, owners])
    model, loss = keras.Model((nodes, owners), layers.Dense(1)(pooled)), keras.losses.MeanSquaredError()
    batches = [
        ((data.normal(len(graphs), 3), np.array(graphs, "int32")), 3 * data.uniform(graphs[-1] + 1, 1))
        for graphs in ([0, 1, 2], [0] * 9)
    ]
    parts = [Part("", loss, lambda x, y: np.ones(len(y)))]
    return Setup(model, loss, optimizers.SGD(0.1), batches, batches, parts=parts)


def repeated_rows():
    return setup_with(optimizers.Adam(0.05, clipvalue=0.03), ids=data.labels(ROWS))


def averages():
    return setup_with(optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), averaged=True)


def falling_rate():
    schedule = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    return setup_with(optimizers.SGD(schedule), schedule=schedule)


def nan_in_a_batch():
    setup = setup_with(optimizers.Adam(0.05), metrics=["mae"], options={"on_nan": "skip"})
    setup.train[1][1][0] = np.nan
    return setup


def two_outputs(loss, **rest):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [layers.Dense(2, name=name)(inputs) for name in "ab"])
    y = data.uniform(data.SAMPLES, 2), data.normal(data.SAMPLES, 2, seed=1)
    return Setup(model, loss, optimizers.SGD(0.1), *data.split((data.normal(data.SAMPLES, 3), y)), **rest)


def function_of_all_outputs():
    return two_outputs(lambda y, outputs: tf.reduce_mean(tf.square(outputs[0] * outputs[1] - y[0] - y[1]), axis=-1))


def flat_list():
    return two_outputs(["mse", "mse"], metrics=["mae", "mse"])


def late_layer():
    return setup_with(optimizers.Adam(0.05), options={"freeze": {"head": 1}})


def fewer_steps_than_batches():
    return setup_with(optimizers.SGD(0.1), steps=1)


SHOWN_BY = {
    "Logged loss": joined_graphs,
    "Sparse gradients": repeated_rows,
    "Averaged weights": averages,
    "Learning rate": falling_rate,
    "Non-finite batches": nan_in_a_batch,
    "Plain functions": function_of_all_outputs,
    "Flat metric lists": flat_list,
    "Late layers": late_layer,
    "Finite data with steps": fewer_steps_than_batches,
}


def pack(cases):
    return [Pack(case.subject.__name__, (case,), lambda cases: cases[0].subject(), WAYS) for case in cases]


KIND = Kind("differences", [Case(name, build) for name, build in SHOWN_BY.items()], pack, quick=2)
