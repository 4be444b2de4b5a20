"""Seeded random combinations of the model's form, the data, the precision and the way in."""

import contextlib
import random

import numpy as np

from tests.parity import custom, data
from tests.parity.records import Case, Kind, Pack, Part, Setup, Way
from tftrain.compat import KERAS_3, keras

layers = keras.layers
COUNT, SAMPLES, LENGTH = 18, 20, 4
TOLERANCES = {"float32": 2e-5, "float64": 2e-5, "mixed_float16": 3e-3, "mixed_bfloat16": 2e-2}
BATCHES = {"even": ((4, 4, 4), (4,)), "short last": ((5, 5, 2), (5, 2)), "uneven": ((2, 7, 1), (1, 6))}


def dense(width, name, **options):
    return layers.Dense(width, name=name, **options)


def regression(model, reduction):
    x, y = data.normal(SAMPLES, 3), data.normal(SAMPLES, 2, seed=1)
    model(x[:1])  # Builds a subclassed model.
    settings = {"loss": keras.losses.Huber(reduction=reduction), "metrics": ["mae"], "weighted_metrics": ["mse"]}
    parts = [Part("", settings["loss"], lambda x, y: np.ones(len(y)))]
    return model, (x, y, data.sample_weights(SAMPLES)), {**settings, "parts": parts}


def sequential(reduction):
    first = dense(4, "first", activation="tanh", kernel_regularizer="l2")
    return regression(keras.Sequential([keras.Input((3,)), first, dense(2, "last")]), reduction)


def subclassed(reduction):
    return regression(custom.UserModel(0.7, 2), reduction)


def own_compute_loss(reduction):
    model, arrays, settings = regression(custom.UserModelWithLoss(0.7, 2), reduction)
    return model, arrays, {**settings, "parts": ()}


def own_train_step(reduction):
    model, arrays, settings = regression(custom.UserModelWithStep(0.7, 2), reduction)
    return model, arrays, {**settings, "parts": ()}


def functional(reduction):
    """Two inputs, a shared layer, and two outputs in a list."""
    inputs, shared = (keras.Input((3,)), keras.Input((3,))), dense(4, "shared", activation="tanh")
    hidden = layers.Add()([shared(each) for each in inputs])
    model = keras.Model(inputs, [dense(1, "size")(hidden), dense(3, "kind", activation="softmax")(hidden)])
    x = data.normal(SAMPLES, 3), data.normal(SAMPLES, 3, seed=4)
    y, weights = (data.uniform(SAMPLES), data.labels(SAMPLES)), data.sample_weights(SAMPLES)
    losses = [keras.losses.MeanSquaredError(reduction=reduction), "sparse_categorical_crossentropy"]
    parts = [Part("size", losses[0], lambda x, y: np.ones(len(y)), key=0, factor=0.5)]
    settings = {"loss": losses, "loss_weights": [0.5, 2.0], "metrics": [["mae"], ["accuracy"]], "parts": parts}
    return model, (x, y, (weights, weights[::-1])), settings


def nested_outputs(reduction):
    inputs = keras.Input((3,))
    hidden = dense(4, "first", activation="tanh")(inputs)
    model = keras.Model(inputs, {"p": dense(1, "p")(hidden), "q": (dense(2, "a")(hidden), dense(2, "b")(hidden))})
    y = {"p": data.uniform(SAMPLES, 1), "q": (data.uniform(SAMPLES, 2), data.normal(SAMPLES, 2))}
    weights = data.sample_weights(SAMPLES)
    losses = {"p": keras.losses.Huber(reduction=reduction), "q": ("mse", "mae")}
    parts = [Part("p", losses["p"], lambda x, y: np.ones(len(y)), key="p")]
    arrays = data.normal(SAMPLES, 3), y, {"p": weights, "q": (weights[::-1], weights)}
    renamed = {"q/a": "q_1", "q/b": "q_2"} if KERAS_3 else {"a": "q_1", "b": "q_2"}
    return model, arrays, {"loss": losses, "parts": parts, "renamed": renamed}


def padded_ids():
    lengths = 1 + data.labels(SAMPLES, 1, classes=LENGTH, seed=5)
    return (1 + data.labels(SAMPLES, LENGTH, classes=5)) * (np.arange(LENGTH) < lengths)


def masked(reduction):
    stack = [layers.Embedding(6, 3, mask_zero=True), dense(3, "last", activation="softmax")]
    model = keras.Sequential([keras.Input((LENGTH,), dtype="int32"), *stack])
    loss = keras.losses.SparseCategoricalCrossentropy(reduction=reduction)
    arrays = padded_ids(), data.labels(SAMPLES, LENGTH, seed=6), data.sample_weights(SAMPLES, LENGTH)
    settings = {"loss": loss, "metrics": ["accuracy"], "parts": [Part("", loss, lambda x, y: x != 0)]}
    return model, arrays, settings


def masked_and_pooled(reduction):
    """One part counts tokens, and the other samples."""
    inputs = keras.Input((LENGTH,), dtype="int32")
    tokens = layers.Embedding(6, 3, mask_zero=True)(inputs)
    outputs = {"each": dense(2, "each")(tokens), "whole": dense(2, "whole")(layers.GlobalAveragePooling1D()(tokens))}
    y = {"each": data.normal(SAMPLES, LENGTH, 2), "whole": data.normal(SAMPLES, 2)}
    weights = {"each": data.sample_weights(SAMPLES, LENGTH), "whole": data.sample_weights(SAMPLES)}
    losses = {"each": keras.losses.MeanSquaredError(reduction=reduction), "whole": "mse"}
    parts = [Part("each", losses["each"], lambda x, y: x != 0, key="each")]
    return keras.Model(inputs, outputs), (padded_ids(), y, weights), {"loss": losses, "parts": parts}


def void_pixels(reduction):
    model = keras.Sequential([keras.Input((2, 2, 3)), dense(3, "last")])
    y = data.labels(SAMPLES, 2, 2, classes=5)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=255, reduction=reduction)
    arrays = data.normal(SAMPLES, 2, 2, 3), np.where(y < 3, y, 255), data.sample_weights(SAMPLES, 2, 2)
    return model, arrays, {"loss": loss, "parts": [Part("", loss, lambda x, y: y != 255)]}


FORMS = (
    *(sequential, functional, subclassed, own_compute_loss, own_train_step),
    *(nested_outputs, masked, masked_and_pooled, void_pixels),
)
AXES = {
    "form": FORMS,
    "weighted": (False, True),
    "batches": tuple(BATCHES),
    "precision": ("float32", "float32", *TOLERANCES),
    "reduction": ("sum_over_batch_size", "sum_over_batch_size", "sum", *["mean_with_sample_weight"] * KERAS_3),
    "accumulate": (1, 2, 2, 3),
    "jit": (True, "auto", *[False] * 3, *["eager"] * 4),
    "entry": ("Trainer", "fit_one_epoch", "fit"),
    "compiled": (False, True),
}


def cases():
    """Every value of each axis comes about equally often."""
    draw = random.Random(0)
    columns = [draw.sample((values * COUNT)[:COUNT], COUNT) for values in AXES.values()]
    found = []
    for row in zip(*columns, strict=True):
        options = dict(zip(AXES, row, strict=True))
        form = options.pop("form")
        found.append(Case(form.__name__, form, options | limits(form, options)))
    # Masks make shapes depend on the data, which XLA treats in its own way, so this pair is not left to chance.
    return [*found, Case("masked", masked, {axis: AXES[axis][0] for axis in found[0].options} | {"jit": True})]


def limits(form, options):
    """Moves a draw to where `Model.fit` can say what is right, at a fair cost."""
    changes = {"compiled": True} if options["entry"] == "fit" else {}
    if form in (own_compute_loss, own_train_step):
        # Such a model trains by what it was compiled with, and Keras counts its samples.
        changes |= {"compiled": True, "reduction": "sum_over_batch_size"}
    # A step of the model's own applies each batch, and a large batch logs a larger sum.
    if form is own_train_step or options["reduction"] == "sum":
        changes["accumulate"] = 1
    if form is sequential and options["precision"] == "float64":
        changes["precision"] = "float32"  # Keras 3 cannot add a float64 penalty to its float32 loss.
    if options["jit"] is True and options["batches"] == "uneven":
        changes["batches"] = "short last"  # XLA takes seconds for each shape.
    return changes


def pack(cases):
    ways = [Way(case.options["entry"], case.options["jit"], case.options["compiled"]) for case in cases]
    return [Pack(f"{case.name}{n}", (case,), build, (ways[n],)) for n, case in enumerate(cases)]


def build(cases):
    (case,) = cases
    options = case.options
    with policy(options["precision"]):
        model, arrays, settings = case.subject(options["reduction"])
    train, val = data.split(arrays if options["weighted"] else arrays[:2], *BATCHES[options["batches"]])
    optimizer = keras.optimizers.SGD(0.01 if options["reduction"] == "sum" else 0.1, momentum=0.5)
    settings |= {"options": {"accumulate": options["accumulate"]}, "tolerance": TOLERANCES[options["precision"]]}
    return Setup(model, optimizer=optimizer, train=train, val=val, **settings)


@contextlib.contextmanager
def policy(name):
    before = keras.mixed_precision.global_policy()
    keras.mixed_precision.set_global_policy(name)
    try:
        yield
    finally:
        keras.mixed_precision.set_global_policy(before)


KIND = Kind("combinations", cases(), pack, quick=2)
