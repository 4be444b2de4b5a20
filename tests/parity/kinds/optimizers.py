"""A run has one optimizer, so a pack is one optimizer with several of its options set at once."""

import itertools

import numpy as np

from tests.parity import custom, data, options, subjects
from tests.parity.records import Kind, Pack, Setup, Way
from tftrain.compat import KERAS_3, keras

layers, schedules = keras.layers, keras.optimizers.schedules
WAYS = Way(), Way("fit_one_epoch", "eager", compiled=True), Way(jit="eager", resumed=True), Way(jit="eager")
SIZES = (5, 3), (4,)
ROWS = 12


def optimizer_cases():
    found = {each.__name__: each for each in subjects.classes(keras.optimizers, keras.optimizers.Optimizer)}
    found |= {"LossScaleOptimizer": keras.mixed_precision.LossScaleOptimizer, "UserOptimizer": custom.UserOptimizer}
    if not KERAS_3:
        legacy = keras.optimizers.legacy
        found |= {f"legacy.{each.__name__}": each for each in subjects.classes(legacy, legacy.Optimizer)}
        found["UserOptimizerWithGradients"] = custom.UserOptimizerWithGradients
    return [case for name, subject in found.items() for case in subjects.cases_of(subject, name)]


def schedule_cases():
    found = [*subjects.classes(schedules, schedules.LearningRateSchedule), custom.UserSchedule]
    return [case for subject in found for case in subjects.cases_of(subject)]


def pack(cases, build):
    """As few runs for each subject as its options allow. The ways take turns, among runs and among subjects."""
    packs = []
    for turn, (name, own) in enumerate(itertools.groupby(cases, lambda case: case.name)):
        for n, group in enumerate(runs_of(list(own))):
            packs.append(Pack(f"{name}{n}", tuple(group), build, (WAYS[(turn + n) % len(WAYS)],)))
    return packs


def runs_of(cases):
    """The first run has the defaults. The options are dealt out to the others, and each run clips in one way."""
    clipping = [case for case in cases if case.options.keys() & options.EXCLUSIVE]
    others = [case for case in cases if case.options and case not in clipping]
    count = max(1, len(clipping) - 1)
    runs = [[case for case in cases if not case.options], *(others[start::count] for start in range(count))]
    for run, case in zip(runs, clipping, strict=False):
        run.append(case)
    return [run for run in runs if run]


def merged(cases):
    return {name: value for case in cases for name, value in case.options.items()}


def build_optimizer(cases):
    subject, given = cases[0].subject, merged(cases)
    if "learning_rate" in subjects.parameters(subject):
        given.setdefault("learning_rate", 0.05)  # The default moves the weights too little to show a fault.
    averaged = given.get("use_ema", False) or "use_ema" in repr(given.get("optimizer_map"))
    sparse = "loss_scale_factor" not in given  # Keras cannot unscale a sparse gradient.
    return setup_with(subjects.make(subject, given), sparse=sparse, averaged=averaged)


def build_schedule(cases):
    schedule = subjects.make(cases[0].subject, merged(cases))
    return setup_with(keras.optimizers.SGD(schedule), schedule=schedule)


def setup_with(optimizer, ids=None, sparse=True, **rest):
    """A model with dense and sparse gradients. By default no row of its table comes twice."""
    inputs = keras.Input((), dtype="int32")
    rows = layers.Embedding(ROWS, 3) if sparse else layers.CategoryEncoding(ROWS, "one_hot")
    model = keras.Model(inputs, layers.Dense(2, use_bias=not sparse, name="head")(rows(inputs)))
    model.set_weights([data.normal(*weight.shape) / 2 for weight in model.get_weights()])
    arrays = np.arange(ROWS, dtype="int32") if ids is None else ids, data.normal(ROWS, 2, seed=1)
    return Setup(model, "mse", optimizer, *data.split(arrays, *SIZES), **rest)


OPTIMIZERS = Kind("optimizers", optimizer_cases(), lambda cases: pack(cases, build_optimizer), quick=3)
SCHEDULES = Kind("schedules", schedule_cases(), lambda cases: pack(cases, build_schedule), quick=1)
