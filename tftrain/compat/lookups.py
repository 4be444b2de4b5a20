"""What preprocessing layers have learned outside their weights: vocabularies and bin boundaries."""

from collections.abc import Mapping
from typing import Any

from tftrain.compat.models import all_layers
from tftrain.compat.types import Layer, Model
from tftrain.compat.version import keras

_KINDS = (keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.Discretization)


def lookup_layers(model: Model) -> list[Any]:
    return [layer for layer in all_layers(model) if isinstance(layer, _KINDS)]


def get_lookup(layer: Layer) -> dict[str, Any] | None:
    """As plain JSON. None if the layer has learned nothing yet, or its tokens are not text."""
    if isinstance(layer, keras.layers.Discretization):
        return None if layer.bin_boundaries is None else {"bins": list(map(float, layer.bin_boundaries))}
    try:
        if not layer.lookup_table.size():
            return None
        tokens = [token if isinstance(token, str) else int(token) for token in layer.get_vocabulary()]
    except UnicodeDecodeError:
        return None
    weights = layer.idf_weights_const.numpy().tolist()[: len(tokens)] if layer.output_mode == "tf_idf" else None
    return {"tokens": tokens, "idf_weights": weights}


def set_lookup(layer: Layer, lookup: Mapping[str, Any]) -> None:
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = lookup["bins"]
    else:
        layer.set_vocabulary(lookup["tokens"], idf_weights=lookup["idf_weights"])
