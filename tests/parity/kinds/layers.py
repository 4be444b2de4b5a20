"""Each layer feeds a head of its own. A layer runs unless it is known to have no state."""

import re

import numpy as np
import tensorflow as tf

from tests.parity import custom, data, subjects
from tests.parity.differences import RandomLayersOnKeras2
from tests.parity.kinds.weight_rules import side_by_side
from tests.parity.records import Case, Kind, Setup, Way, tag
from tftrain.compat import KERAS_3, keras

layers = keras.layers
RESUMED = Way(jit="eager", resumed=True)
WAYS = {"traced": (Way(suffix=".weights.h5"), RESUMED), "eager": (RESUMED,)}
# A graph can differ from eager code in how it updates state, so one layer of each sort of state is traced too.
TRACED = "Normalization$|Dropout$|Noise|Lookup|Vectorization|Embedding|^Dense$|User"
TRACED += "|^SimpleRNN$" * KERAS_3  # Keras 2's own graph draws other dropout masks than its eager code.
BATCH, SAMPLES = 4, 12  # Stateful layers need batches of one size.
WORDS = np.array(["ant", "bee", "cat", "dog", "eel", "fox"])

INPUTS = {
    "vector": data.normal(SAMPLES, 3),
    "sequence": data.normal(SAMPLES, 2, 3),
    "image": data.uniform(SAMPLES, 4, 4, 3),
    "strips": data.normal(SAMPLES, 2, 3, 2),
    "volume": data.normal(SAMPLES, 2, 3, 3, 2),
    "film": data.normal(SAMPLES, 2, 2, 2, 2, 1),
    "sound": data.normal(SAMPLES, 16, 1),
    "ids": data.labels(SAMPLES, 3, classes=6),
    "word": WORDS[data.labels(SAMPLES, 1, classes=6)].astype(object),
}

# The first match of a layer's name counts. A layer that matches none gets an image.
TAKES = {
    "ConvLSTM1D": "strips",
    "ConvLSTM2D": "volume",
    "ConvLSTM3D": "film",
    "1D|RNN|LSTM|GRU|Bidirectional|TimeDistributed|Attention": "sequence",
    "3D": "volume",
    "Embedding|IntegerLookup": "ids",
    "StringLookup|TextVectorization": "word",
    "Spectrogram": "sound",
    "^Dense$": "vector",
}
TAKES_A_PAIR = "(Additive)?Attention"
TAKES_TWO_ARGUMENTS = "MultiHeadAttention|GroupedQueryAttention"

# Set wherever a layer has them, because they give it state or let it run on data this small.
ALWAYS = {
    "bin_boundaries": [0.3, 0.6],
    "chain_depth": 1,
    "dropout": 0.3,
    "fft_length": 8,
    "frame_length": 8,
    "frame_step": 4,
    "groups": 1,
    "num_chains": 1,
    "num_ops": 1,
    "output_sequence_length": 2,
    "recurrent_dropout": 0.3,
    "seed": 7,
    "use_scale": True,
    "value_range": (0, 1),
}

# Each gives a further case, because it changes which variables a layer has.
VARIED = {"lora_rank": 2, "renorm": True, "stateful": True}


def cases():
    found = []
    for subject in [*subjects.classes(layers, layers.Layer), custom.UserLayer]:
        varied = [{name: value} for name, value in VARIED.items() if name in subjects.parameters(subject)]
        found += [Case(subject.__name__, subject, options) for options in [{}, *varied]]
    return found


def group(case):
    return "traced" if re.search(TRACED, case.name) else "eager"


def pack(cases):
    return subjects.in_packs(cases, 14, build, WAYS.get, group)


# Keras 2's recurrent layers take no seed. Built with generators on both sides, they draw the same one.
@RandomLayersOnKeras2.while_building()
def build(cases):
    takes = [next((kind for pattern, kind in TAKES.items() if re.search(pattern, c.name)), "image") for c in cases]
    x = {kind: INPUTS[kind] for kind in takes}
    inputs = {kind: placeholder(kind) for kind in x}
    outputs = [branch(case, inputs[takes[index]], tag(index)) for index, case in enumerate(cases)]
    model = keras.Model(inputs, side_by_side(outputs))
    batches = data.split((x, data.normal(SAMPLES, len(cases), seed=1)), (BATCH, BATCH), (BATCH,))
    return Setup(model, "mse", keras.optimizers.SGD(0.01 * len(cases)), *batches, epochs=1, predicts=True)


def placeholder(kind):
    values = INPUTS[kind]
    dtype = "string" if kind == "word" else values.dtype.name
    return keras.Input(values.shape[1:], batch_size=BATCH, dtype=dtype, name=kind)


def branch(case, inputs, name):
    always = {option: value for option, value in ALWAYS.items() if option in subjects.parameters(case.subject)}
    if not KERAS_3 and "ConvLSTM" in case.name:  # There it keeps its last dropout mask, and predicts with it.
        always |= {"dropout": 0, "recurrent_dropout": 0}
    layer = subjects.make(case.subject, {**always, **case.options, "name": f"{name}_subject"})
    adapt(layer)
    if re.search("Cells?$", case.name):
        layer = layers.RNN(layer, name=f"{name}_loop")
    if re.fullmatch(TAKES_TWO_ARGUMENTS, case.name):
        outputs = layer(inputs, inputs)
    else:
        outputs = layer([inputs, inputs] if re.fullmatch(TAKES_A_PAIR, case.name) else inputs)
    return layers.Dense(1, use_bias=False, name=name)(layers.Lambda(digest, output_shape=(1,))(outputs))


def digest(values):
    """One number a sample, which depends on each value and on its place. Some layers change their shape at random."""
    flat = tf.reshape(tf.cast(values, "float32"), (BATCH, -1))
    places = tf.cast(tf.range(tf.shape(flat)[1]), "float32")
    return tf.reduce_sum(flat * tf.cos(places), axis=1, keepdims=True) / 3


def adapt(layer):
    if isinstance(layer, layers.Normalization):
        # From the global generator, so a fresh model has other statistics until it loads a file.
        layer.adapt(np.random.normal(2, 3, (4, 4, 4, 3)).astype("float32"))
    elif isinstance(layer, layers.IntegerLookup):
        layer.set_vocabulary([4, 2, 5])
    elif isinstance(layer, (layers.StringLookup, layers.TextVectorization)):
        layer.set_vocabulary(["eel", "ant", "cat"])


KIND = Kind("layers", cases(), pack, quick=1)
