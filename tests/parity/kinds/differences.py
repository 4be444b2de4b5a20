"""For each deliberate difference, a run in which it shows."""

import dataclasses

import numpy as np
import tensorflow as tf

from tests.parity import custom, data
from tests.parity.differences import RandomLayersOnKeras2
from tests.parity.kinds import combinations
from tests.parity.kinds.optimizers import ROWS, setup_with
from tests.parity.records import Case, Kind, Pack, Part, Setup, Way
from tftrain.compat import KERAS_3, keras

layers, optimizers = keras.layers, keras.optimizers


def padded_loss():
    return dataclasses.replace(padded_sequences(), metrics=None)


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


def stack(shape, *middle, loss="mse", y=None, weights=(), **rest):
    """Layers that end in one sigmoid unit."""
    model = keras.Sequential([keras.Input(shape), *middle, layers.Dense(1, activation="sigmoid")])
    y = data.uniform(data.SAMPLES, *model.output_shape[1:]).round() if y is None else y
    batches = data.split((data.normal(data.SAMPLES, *shape), y, *weights))
    return Setup(model, loss, optimizers.SGD(0.1), *batches, **rest)


def no_reduction():
    return stack((3,), loss=keras.losses.MeanSquaredError(reduction="none"))


def flat_targets():
    return stack((3,), loss=custom.UserLoss(1.0), y=data.uniform(data.SAMPLES))


def a_weight_for_each_sequence():
    return stack((2, 3), loss=custom.UserLoss(1.0), weights=[data.sample_weights(data.SAMPLES)])


def padded_sequences():
    metrics = [keras.metrics.RootMeanSquaredError(name="rmse"), keras.metrics.Precision(name="precision")]
    setup = stack((2, 3), layers.Masking(), metrics=metrics)
    for x, _ in setup.train + setup.val:
        x[::2, 1] = 0
    setup.loss = keras.losses.MeanSquaredError()
    setup.parts = [Part("", setup.loss, lambda x, y: np.any(x, axis=-1))]
    return setup


def worst(y, prediction):
    return tf.reduce_max(tf.abs(y - prediction))


def one_value_a_batch():
    return stack((3,), metrics=[worst])


def a_step_of_its_own():
    model, arrays, _ = combinations.own_train_step("sum_over_batch_size")
    return Setup(model, "mse", optimizers.SGD(0.1), *data.split(arrays))


def a_loss_of_its_own():
    model, arrays, _ = combinations.regression(custom.UserModelWithPenalty(0.7, 2), "sum_over_batch_size")
    return Setup(model, "mse", optimizers.SGD(0.1), *data.split(arrays))


def nested_names():
    model, arrays, settings = combinations.nested_outputs("sum_over_batch_size")
    train, val = data.split(arrays[:2])
    return Setup(model, optimizer=optimizers.SGD(0.1), train=train, val=val, **settings)


def two_thresholds():
    return stack((3,), metrics=[keras.metrics.TruePositives([0.3, 0.6], name="hits")])


@RandomLayersOnKeras2.while_building()
def memory_and_seeds():
    recurrent = layers.SimpleRNN(2, stateful=True, dropout=0.3)
    model = keras.Sequential([keras.Input((2, 3), batch_size=4), recurrent])
    batches = data.split((data.normal(8, 2, 3), data.uniform(8, 2)), (4,), (4,))
    return Setup(model, "mse", optimizers.SGD(0.1), *batches)


def dropout():
    return stack((3,), layers.Dropout(0.5, seed=1))


def repeated_rows():
    return setup_with(optimizers.Adam(0.05, clipvalue=0.03), ids=data.labels(ROWS))


def averages():
    return setup_with(optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), averaged=True)


def falling_rate():
    schedule = optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    return setup_with(optimizers.SGD(schedule), schedule=schedule)


def nan_in_a_batch():
    setup = setup_with(optimizers.Adam(0.05), metrics=["mae"], options={"on_nan": "skip"})
    setup.train[0][1][0] = np.nan
    return setup


def nan_in_a_group():
    setup = stack((3,), options={"on_nan": "skip", "accumulate": 2})
    setup.train = [(x[None], y[None]) for batch in setup.train for x, y in zip(*batch, strict=True)]
    setup.train[1][1][0] = np.nan
    return setup


def two_outputs(loss, **rest):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [layers.Dense(2, name=name)(inputs) for name in "ab"])
    y = data.uniform(data.SAMPLES, 2), data.normal(data.SAMPLES, 2, seed=1)
    return Setup(model, loss, optimizers.SGD(0.1), *data.split((data.normal(data.SAMPLES, 3), y)), **rest)


def joint_error(y, outputs):
    return tf.reduce_mean(tf.square(outputs[0] * outputs[1] - y[0] - y[1]), axis=-1)


def function_of_all_outputs():
    return two_outputs(joint_error, metrics=[joint_error])


def flat_list():
    return two_outputs(["mse", "mse"], metrics=["mae", "mse"])


def late_layer():
    return setup_with(optimizers.Adam(0.05), options={"freeze": {"head": 1}})


def late_layer_of_a_subclass():
    return setup_with(custom.UserOptimizer(0.5), options={"freeze": {"head": 1}})


def late_layer_under_an_own_norm():
    return setup_with(custom.UserOptimizerWithNorm(0.5), options={"freeze": {"head": 1}})


def own_minimize():
    return setup_with(custom.UserOptimizerWithMinimize(0.5))


def fewer_steps_than_batches():
    return setup_with(optimizers.SGD(0.1), steps=1)


SHOWN_BY = {
    "Logged loss": [padded_loss, joined_graphs],
    "Unreduced losses": [no_reduction],
    "Shapes": [flat_targets, a_weight_for_each_sequence],
    "Masks in metrics": [padded_sequences],
    "Scalar metrics": [one_value_a_batch],
    "Values of a model's own step": [a_step_of_its_own],
    "A model's own loss": [a_loss_of_its_own],
    "Names of outputs": [nested_names],
    "Values by class": [two_thresholds],
    "State in validation": [memory_and_seeds],
    "Random layers on Keras 2": [dropout],
    "Sparse gradients": [repeated_rows],
    "Averaged weights": [averages],
    "Learning rate": [falling_rate],
    "Non-finite batches": [nan_in_a_batch, nan_in_a_group],
    "Plain functions": [function_of_all_outputs],
    "Flat metric lists": [flat_list],
    "Late layers": [late_layer, late_layer_of_a_subclass, late_layer_under_an_own_norm],
    "An optimizer's own minimize": [own_minimize],
    "Finite data with steps": [fewer_steps_than_batches],
}

COMPILED = a_step_of_its_own, a_loss_of_its_own
OF_TRAINER_ALONE = {"Plain functions", "Flat metric lists", "Finite data with steps"}

# On this Keras, `Model.fit` does as tftrain does.
SAME_HERE = (
    {"Random layers on Keras 2", "A model's own loss", "An optimizer's own minimize"}
    if KERAS_3
    else {"Shapes", "Masks in metrics", "Flat metric lists"}
)


def pack(cases):
    return [
        Pack(case.subject.__name__, (case,), build, (Way(jit="eager", compiled=case.subject in COMPILED),))
        for case in cases
    ]


def build(cases):
    (case,) = cases
    return case.subject()


KIND = Kind("differences", [Case(name, each) for name, builds in SHOWN_BY.items() for each in builds], pack, quick=1)
