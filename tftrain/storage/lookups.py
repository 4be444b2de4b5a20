"""Vocabularies and bin boundaries, without which a model's weights mean something else."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tftrain import compat
from tftrain.compat.types import Model
from tftrain.errors import CheckpointError, warn


def restore(model: Model, saved: Sequence[Any] | None, path: Path, whole: bool = True) -> None:
    """Give the model those of a file. One that takes only some of the file's weights keeps its own, and is told."""
    layers = compat.lookup_layers(model)
    if saved is None or not layers:
        return
    own = list(map(compat.get_lookup, layers))
    if not whole or len(saved) != len(layers):
        if differing := [layer.name for layer, lookup in zip(layers, own, strict=True) if lookup not in saved]:
            warn(
                f"The vocabulary of {', '.join(differing)} is not one that {path} was saved with, and is kept. "
                "Any weights that were loaded for its tokens belong to other tokens."
            )
        return
    changes = [change for change in zip(layers, own, saved, strict=True) if change[2] not in (None, change[1])]
    for done, (layer, _, lookup) in enumerate(changes):
        try:
            compat.set_lookup(layer, lookup)
        except (ValueError, RuntimeError, TypeError, KeyError) as error:
            for earlier, before, _ in changes[:done]:
                if before is not None:
                    compat.set_lookup(earlier, before)
            raise CheckpointError(
                f"The layer {layer.name!r} cannot take the vocabulary in {path}: {error} The model is unchanged."
            ) from error
    if changes:
        compat.forget_traces(model)


def warn_of_unknown(model: Model, path: Path, loaded: Collection[int]) -> None:
    """For a file that records none, apart from those that Keras 2 lists among the `loaded` weights."""
    layers = [layer for layer in compat.lookup_layers(model) if not any(id(w) in loaded for w in layer.weights)]
    if layers:
        warn(
            f"{path} does not record the vocabulary of {', '.join(layer.name for layer in layers)}. The weights are "
            "right only if it is the one that they were trained with."
        )
