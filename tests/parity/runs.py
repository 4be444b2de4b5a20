"""Trains a pack with `Model.fit` and with tftrain. Each gives its weights and logs as named arrays."""

import contextlib
import functools
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf

import tftrain
from tests.parity import data
from tests.parity.differences import ALLOWANCES
from tests.parity.records import tag
from tftrain.compat import keras


def fresh(build, cases, seed=0):
    # Nothing here draws from TensorFlow's global seed, and setting it discards every kernel that was made.
    with mock.patch.object(tf.random, "set_seed"), mock.patch.object(tf.compat.v2.random, "set_seed"):
        keras.utils.set_random_seed(seed)
    return build(cases)


def settings(setup):
    return {name: getattr(setup, name) for name in ("metrics", "weighted_metrics", "loss_weights")}


def outcome(model, history):
    values = {}
    for number, layer in enumerate(layer for layer in model.layers if layer.weights):
        # Keras numbers the layers that have no name of their own anew for each model.
        name = layer.name if layer.name.startswith("case") else f"layer {number}"
        values |= {f"weight {index} of {name}": weight for index, weight in enumerate(layer.get_weights())}
    return values | {
        name: np.array([np.squeeze(each) for each in epochs], "float64") for name, epochs in history.items()
    }


def predictions(model, setup):
    """The columns of the one output, which are the cases of a pack of layers."""
    for layer in model.layers:
        if getattr(layer, "stateful", False):
            layer.reset_states()
    columns = np.asarray(model(tf.nest.map_structure(tf.constant, setup.val[0][0]), training=False)).T
    return {f"reloaded prediction of {tag(index)}": column for index, column in enumerate(columns)}


# Keras


@functools.cache
def with_keras(build, cases, without=None):
    """What `Model.fit` gives, under every allowance but `without`. Eager is cheaper for so few steps."""
    allowed = [allowance for name, allowance in ALLOWANCES.items() if name != without]
    with contextlib.ExitStack() as stack:
        for allowance in allowed:
            stack.enter_context(allowance.while_building())
        setup = fresh(build, cases)
    allowances = [allowance(setup) for allowance in allowed]
    size = setup.options.get("accumulate", 1)
    large_batches = [data.joined(setup.train[start : start + size]) for start in range(0, len(setup.train), size)]
    setup.model.compile(setup.optimizer, setup.loss, run_eagerly=True, **settings(setup))
    history = setup.model.fit(
        dataset(large_batches),
        validation_data=dataset(setup.val),
        epochs=setup.epochs,
        steps_per_epoch=setup.steps,
        callbacks=allowances,
        shuffle=False,
        verbose=0,
    )
    values = outcome(setup.model, history.history)
    if setup.predicts:
        values |= predictions(setup.model, setup)
    return values, setup.tolerance


def dataset(batches):
    if isinstance(batches, dict):  # Of validation sets.
        return {name: dataset(own) for name, own in batches.items()}
    return functools.reduce(tf.data.Dataset.concatenate, map(tf.data.Dataset.from_tensors, batches))


# tftrain


def with_tftrain(build, cases, way):
    with tempfile.TemporaryDirectory() as folder:
        setup = fresh(build, cases)
        run_dir = Path(folder, "run") if way.resumed else None
        if way.resumed:
            drive(setup, way, run_dir, max_steps=setup.epochs * len(setup.train) - 1)
            setup = fresh(build, cases)
        values = outcome(setup.model, drive(setup, way, run_dir))
        if setup.predicts:
            path, other = Path(folder, f"trained{way.suffix}"), fresh(build, cases, seed=1).model
            tftrain.save_weights(setup.model, path)
            tftrain.load_weights(other, path)
            values |= predictions(other, setup)
    return values


def drive(setup, way, run_dir, **limits):
    """Trains with tftrain, and returns each logged name's values. A further way in is a further branch here."""
    model, loss, optimizer = setup.model, setup.loss, setup.optimizer
    options = {"jit": way.jit, "verbose": 0, **setup.options}
    if way.compiled:
        model.compile(optimizer, loss, **settings(setup))
        loss, optimizer = None, model.optimizer
    else:
        options |= {name: value for name, value in settings(setup).items() if value is not None}

    if way.entry == "Trainer":
        with tftrain.Trainer(model, loss, optimizer, run_dir=run_dir, **options) as trainer:
            return trainer.fit(
                setup.train, setup.val, epochs=setup.epochs, shuffle=False, steps=setup.steps, **limits
            ).history
    if way.entry == "fit":
        options |= {"validation_data": dataset(setup.val), "shuffle": False, "run_dir": run_dir, **limits}
        return tftrain.fit(model, dataset(setup.train), epochs=setup.epochs, **options).history
    if way.entry == "fit_one_epoch":
        # Without `unpack`, the classic loop takes a batch's third item for file names.
        options |= {"save_dir": run_dir, "shuffle": False, "unpack": tuple, **limits}
        rest = setup.steps, None, setup.train, setup.val, setup.epochs
        logs = [
            tftrain.fit_one_epoch(model, loss, None, optimizer, epoch, *rest, **options)
            for epoch in range(setup.epochs)
        ]
        return {name: [each[name] for each in logs] for name in logs[-1]}
    raise ValueError(f"No way in is called {way.entry!r}.")
