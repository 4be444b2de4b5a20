"""`freeze={layer: epoch}`: layers that are frozen until an epoch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tftrain import compat
from tftrain.support import arguments

_FLAGS = "_tftrain_trainable_when_unfrozen"


class _Note:
    """How a layer is to be when it is unfrozen. Keras would track a tuple's weights as the layer's own."""

    def __init__(self, trainable: bool, weights: list[Any]) -> None:
        self.trainable, self.weights = trainable, weights


def checked(model: Any, freeze: Any) -> list[tuple[Any, int]]:
    """Each layer to freeze, inner ones included, with the epoch from which it trains."""
    if not isinstance(freeze, Mapping):
        raise TypeError(f"freeze must be a dict {{layer or its name: epoch}}; got {arguments.describe(freeze)}.")
    layers = compat.all_layers(model)
    until: dict[int, tuple[Any, int]] = {}
    for key, epoch in freeze.items():
        epoch = arguments.count("An epoch in freeze", epoch, 0)
        named = [layer for layer in layers if layer is key or (isinstance(key, str) and layer.name == key)]
        if not named:
            name = getattr(key, "name", key)
            raise ValueError(
                f"freeze names {name!r}, which is not a layer of the model. "
                + arguments.nearest(name, {layer.name for layer in layers})
            )
        for layer in named:
            for part in compat.all_layers(layer):
                # A part that the user froze within a trainable layer, such as BatchNorm, stays frozen. The
                # note outlives this trainer, because a later one may find the whole layer frozen by us.
                if layer.trainable or _FLAGS not in vars(part):
                    vars(part)[_FLAGS] = _Note(part.trainable or not layer.trainable, compat.weights_to_unfreeze(part))
                until[id(part)] = part, max(epoch, until.get(id(part), (part, 0))[1])
    return list(until.values())


def apply(frozen: list[tuple[Any, int]], epoch: int) -> None:
    for layer, until in frozen:
        set_trainable(layer, epoch >= until and vars(layer)[_FLAGS].trainable)


def set_trainable(layer: Any, trainable: bool) -> None:
    if layer.trainable != trainable:
        compat.set_trainable_alone(layer, trainable, vars(layer)[_FLAGS].weights)
