"""Each regulariser, constraint and initialiser acts on a layer of its own."""

from tests.parity import custom, data, subjects
from tests.parity.records import Kind, Setup, Way, tag
from tftrain.compat import keras

WAYS = Way(), Way("fit_one_epoch", "eager", compiled=True)


def cases(classes, *uses):
    return [case for subject in classes for use in uses for case in subjects.cases_of(subject, use=f"as {use}")]


def pack(cases):
    return subjects.in_packs(cases, 15, build, lambda group: WAYS, lambda case: case.use.removeprefix("as "))


def build(cases):
    inputs = keras.Input((3, 3, 2))
    flat = keras.layers.Flatten()(inputs)
    outputs = []
    for index, case in enumerate(cases):
        rule = {case.use.removeprefix("as "): subjects.make(case.subject, case.options), "name": tag(index)}
        if "kernel_constraint" in rule:  # Some constraints need a convolution's kernel.
            outputs.append(keras.layers.Flatten()(keras.layers.Conv2D(3, 3, use_bias=False, **rule)(inputs)))
        else:
            outputs.append(keras.layers.Dense(3, use_bias=False, **rule)(flat))
    model = keras.Model(inputs, side_by_side(outputs))
    arrays = data.normal(data.SAMPLES, 3, 3, 2), data.normal(data.SAMPLES, 3 * len(cases), seed=1)
    return Setup(model, "mse", keras.optimizers.SGD(0.1), *data.split(arrays))


def side_by_side(outputs):
    return keras.layers.Concatenate()(outputs) if len(outputs) > 1 else outputs[0]


regularizers = [*subjects.classes(keras.regularizers, keras.regularizers.Regularizer), custom.UserRegularizer]
constraints = [*subjects.classes(keras.constraints, keras.constraints.Constraint), custom.UserConstraint]

REGULARIZERS = Kind("regularizers", cases(regularizers, "kernel_regularizer", "activity_regularizer"), pack, quick=1)
CONSTRAINTS = Kind("constraints", cases(constraints, "kernel_constraint"), pack, quick=1)
INITIALIZERS = Kind("initializers", cases([custom.UserInitializer], "kernel_initializer"), pack, quick=0)
