"""Each loss trains a head of its own."""

import numpy as np

from tests.parity import custom, data, subjects, tasks
from tests.parity.records import Kind, Part, Setup, Way, tag
from tftrain.compat import keras

GRAPH, EAGER, COMPILED = Way(), Way(jit="eager"), Way("fit_one_epoch", "eager", compiled=True)


def cases():
    classes = [*subjects.classes(keras.losses, keras.losses.Loss), custom.UserLoss]
    return [case for subject in classes for case in subjects.cases_of(subject)] + subjects.function_cases(keras.losses)


def group(case):
    if case.use:
        return "functions"
    if case.options.get("reduction") == "none":
        return "unreduced"  # Keras would broadcast the other parts of the loss to their shape.
    return "options" if case.options else "defaults"


def pack(cases):
    def ways(group):
        return GRAPH if group == "defaults" else EAGER, COMPILED

    return subjects.in_packs(cases, 25, build, ways, group)


def build(cases):
    named = {tag(index): case for index, case in enumerate(cases)}
    heads = {name: tasks.task_for(case) for name, case in named.items()}
    model, x = tasks.model_for(heads)
    losses = {
        name: case.subject if case.use else subjects.make(case.subject, case.options) for name, case in named.items()
    }
    arrays = x, {name: task.y() for name, task in heads.items()}
    if not cases[0].use:  # The objects get sample weights, and the functions behind them go without.
        arrays += ({name: task.sample_weights() for name, task in heads.items()},)
    parts = [
        Part(name, losses[name], counter(case.options.get("ignore_class")), key=name)
        for name, case in named.items()
        if "ignore_class" in case.options or case.options.get("reduction") == "mean_with_sample_weight"
    ]
    return Setup(model, losses, keras.optimizers.SGD(0.02), *data.split(arrays), parts=parts, epochs=1)


def counter(ignored):
    return lambda x, y: np.ones(len(y)) if ignored is None else y != ignored


KIND = Kind("losses", cases(), pack, quick=1)
