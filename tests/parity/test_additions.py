"""Rates by layer, a schedule by update, validation sets and scores, all in one run, against `Model.fit`.

Keras has none of them. So the model is two towers that share nothing, and `Model.fit` trains each of them alone,
with a Keras schedule of its own rate.
"""

import itertools

import numpy as np
import pytest
from pytest import approx

from tests.parity import catalog, data, runs, subjects
from tests.parity.kinds.optimizers import OPTIMIZERS
from tests.parity.records import Setup, Way
from tftrain.compat import KERAS_3, keras
from tftrain.schedules import by_update, cosine

pytestmark = pytest.mark.parity
RATE, UPDATES, FACTORS = 0.05, 9, {"slow": 0.2, "fast": 1.5}
X, Y = data.normal(24, 3), data.normal(24, 2, seed=1)
TRAIN, VAL = data.split((X, Y), (4, 4, 4, 3), (5, 4))
SETS = {"clean": VAL, "noisy": [(x + 0.5, y) for x, y in VAL]}
WAYS = Way(), Way("fit", compiled=True), Way("fit_one_epoch"), Way(jit=True, resumed=True), Way("fit", "eager", True)
PLAIN = [
    case.subject
    for case in catalog.kept(OPTIMIZERS)
    if not case.options and "learning_rate" in subjects.parameters(case.subject)
    # Keras 2's counts its steps in Python, and its legacy one takes no schedule.
    if KERAS_3 or "Nadam" not in case.name
]


def tower(name):
    layers = [keras.layers.Dense(3, "tanh"), keras.layers.Dense(2)]
    model = keras.Sequential([keras.Input((3,)), *layers], name=name)
    model.set_weights([data.normal(*weight.shape) / 2 for weight in model.get_weights()])
    return model


def median_error(y, prediction):
    return np.median(np.abs(y - prediction))


def with_keras(name, subject, accumulate):
    model = tower(name)
    rate = keras.optimizers.schedules.CosineDecay(RATE * FACTORS[name], UPDATES)
    model.compile(subjects.make(subject, {"learning_rate": rate}), "mse", run_eagerly=True)

    def judge(epoch, logs):
        for part, batches in SETS.items():
            x, y = data.joined(batches)
            logs[f"val_{part}_{name}_loss"] = model.evaluate(x, y, verbose=0)
            logs[f"val_{part}_{name}_median"] = median_error(y, np.asarray(model(x)))

    large = runs.dataset([data.joined(TRAIN[start : start + accumulate]) for start in range(0, len(TRAIN), accumulate)])
    logs = model.fit(large, epochs=2, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=judge)], verbose=0).history
    return model, {f"{name}_loss": logs.pop("loss"), **logs}


def setup_of(subject, accumulate):
    def for_both(batches):
        return [(x, dict.fromkeys(FACTORS, y)) for x, y in batches]

    def medians(y, prediction):
        return {f"{name}_median": median_error(y[name], prediction[name]) for name in FACTORS}

    inputs = keras.Input((3,))
    model = keras.Model(inputs, {name: tower(name)(inputs) for name in FACTORS})
    options = {"rate_factors": FACTORS, "schedule": by_update(cosine(RATE, UPDATES)), "scores": {"medians": medians}}
    sets = {part: for_both(batches) for part, batches in SETS.items()}
    optimizer, loss = subjects.make(subject, {"learning_rate": RATE}), dict.fromkeys(FACTORS, "mse")
    return Setup(model, loss, optimizer, for_both(TRAIN), sets, options={**options, "accumulate": accumulate})


@pytest.mark.parametrize(
    ("subject", "way", "accumulate"),
    [
        pytest.param(subject, way, 1 + n % 2, id=f"{subject.__name__}-{way}", marks=[pytest.mark.slow] * (n > 1))
        for n, (subject, way) in enumerate(zip(PLAIN, itertools.cycle(WAYS)))
    ],
)
def test_same_as_model_fit_on_each_tower(subject, way, accumulate):
    folder = "run" if way.resumed else None
    if way.resumed:
        runs.drive(setup_of(subject, accumulate), way, folder, max_steps=5)
    logs = runs.drive(setup := setup_of(subject, accumulate), way, folder)
    for name in FACTORS:
        alone, expected = with_keras(name, subject, accumulate)
        for ours, theirs in zip(setup.model.get_layer(name).get_weights(), alone.get_weights(), strict=True):
            assert ours == approx(theirs, abs=setup.tolerance)
        for key, values in expected.items():
            assert logs[key] == approx(values, abs=setup.tolerance), key
