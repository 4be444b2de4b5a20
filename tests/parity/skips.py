"""All that the suite leaves out, and why. A pattern matches from the start of `kind: Subject(options) use`."""

import re
from typing import NamedTuple

from tftrain.compat import KERAS_3


class Skip(NamedTuple):
    pattern: str
    reason: str
    applies: bool = True


STATELESS = (
    r"\w*Pooling\dD|(Cropping|UpSampling|ZeroPadding)\dD|CenterCrop|Resizing|Rescaling|UnitNormalization",
    "Activation|ELU|LeakyReLU|ReLU|Softmax|ThresholdedReLU|Flatten|Identity|Lambda|Masking|Permute|RepeatVector|Reshape",
    "Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract|CategoryEncoding|HashedCrossing|Hashing",
    r"AutoContrast|\w*Equalization|MaxNumBoundingBoxes|MelSpectrogram",
)
NO_STATE = Skip(rf"layers: ({'|'.join(STATELESS)})\(", "It has no weights and no state.")

# These would show nothing about tftrain.
POINTLESS = [
    Skip(r".*\(name=", "A name changes no number."),
    Skip(r".*\(dtype=\?", "The base class handles `dtype`, which is tried on MeanSquaredError."),
    Skip(r"layers: (InputLayer|Wrapper|AbstractRNNCell)\(", "It is not a layer to call."),
    Skip(r"layers: (Flax|Jax|TorchModule|TFSM)", "It wraps a model of another framework, or a SavedModel."),
    Skip(r"metrics: MeanTensor\(", "It takes values, not targets and predictions."),
    Skip(r"metrics: F\w+Score\(average='micro'\) weighted", "Keras 2 broadcasts its weights wrongly.", not KERAS_3),
    Skip(r"layers: ConvLSTM[23]D\(stateful", "It is slow, and shares that code with ConvLSTM1D."),
    Skip(r"layers: DenseFeatures\(", "It needs feature columns, which TensorFlow has deprecated."),
    NO_STATE,
]

# A test checks that `Model.fit` does fail on each of these.
BEYOND_KERAS = [
    Skip(r"\w+: SparseCategoricalCrossentropy\(axis=", "Keras 3 takes only the last axis.", KERAS_3),
    Skip(r"losses: categorical_generalized_cross_entropy\(", "The function needs a third argument."),
    Skip(r"metrics: (Mean|Sum)\(", "It takes values, not targets and predictions."),
    Skip(
        r"metrics: (\w+_focal_crossentropy|huber|log_cosh)\(\) by the name", "Keras 3 does not know the name.", KERAS_3
    ),
    Skip(
        r"metrics: .* name (\w+_focal_crossentropy|kl_divergence|kld|KLD)$",
        "Keras 2 does not know the name.",
        not KERAS_3,
    ),
    Skip(
        r"metrics: F\w+Score\((?!average='micro').* weighted",
        "Keras 2 hands it weights of the wrong shape.",
        not KERAS_3,
    ),
    Skip(r"regularizers: Orthogonal\w+\((?!mode).* as activity", "Keras 2 needs a known number of rows.", not KERAS_3),
]

# These run, but not in a graph.
EAGER_ONLY = [
    Skip(
        r"optimizers: Nadam\(",
        "Keras 2 counts its steps in Python, so a graph's result depends on its tracing.",
        not KERAS_3,
    ),
    Skip(r"constraints: RadialConstraint\(", "It makes variables at each call, which `Model.fit` cannot trace."),
]

SKIPS = POINTLESS + BEYOND_KERAS


def skip_for(kind, case, among=SKIPS):
    return next((skip for skip in among if skip.applies and re.match(skip.pattern, f"{kind.name}: {case}")), None)
