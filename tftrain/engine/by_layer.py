"""Options that go by layer: which layers a key means, and the factor of each weight's rate."""

from collections.abc import Mapping, Sequence

from tftrain import compat
from tftrain.compat.types import Layer
from tftrain.support import arguments


def layers_named(option: str, key: Layer | str, layers: Sequence[Layer]) -> list[Layer]:
    named = [layer for layer in layers if layer is key or (isinstance(key, str) and layer.name == key)]
    if not named:
        name, known = getattr(key, "name", key), {layer.name for layer in layers}
        raise ValueError(
            f"{option} names {name!r}, which is not a layer of the model. {arguments.nearest(name, known)}"
        )
    return named


def checked_factors(given: object) -> dict[Layer | str, float] | None:
    if given is not None and not isinstance(given, Mapping):
        raise TypeError(f"rate_factors must be a dict {{layer or its name: factor}}; got {arguments.describe(given)}.")
    return {key: arguments.number("A factor in rate_factors", factor) for key, factor in (given or {}).items()} or None


def weight_factors(given: Mapping[Layer | str, float], layers: Sequence[Layer]) -> dict[int, float]:
    """By the `id` of each copy of a weight. An inner layer's entry comes later than an outer one's, and so wins."""
    entries = [(layer, factor) for key, factor in given.items() for layer in layers_named("rate_factors", key, layers)]
    factors: dict[int, float] = {}
    for layer, factor in sorted(entries, key=lambda entry: -len(compat.all_layers(entry[0]))):
        if not (weights := compat.variable_weights(layer)):
            raise ValueError(f"rate_factors names {layer.name!r}, which has no weights.")
        factors |= {id(replica_copy): factor for weight in weights for replica_copy in compat.copies(weight)}
    return {identity: factor for identity, factor in factors.items() if factor != 1}
