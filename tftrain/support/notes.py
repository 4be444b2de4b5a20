"""What tftrain remembers of a user's model, layer or data. It lives on that object, and goes with it."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Notes:
    # Of a model.
    classic_run: Any = None
    was_called: bool = False
    warned_of_order: bool = False
    # Of a layer: whether it trains once `freeze=` lets it, and which of its weights do.
    when_unfrozen: tuple[bool, list[Any]] | None = None
    # Of data that changes from pass to pass, and may outlive one run to serve the next.
    passes: int = 0
    pass_begun: bool = False
    on_demand: Any = None  # Of a `tf.data` pipeline: the one that is read in its place.


def notes(owner: object, keep: bool = True) -> Notes:
    """Unless they are to be kept, an object that has none is left without."""
    held = getattr(owner, "__dict__", {})
    return (held.setdefault if keep else held.get)("_tftrain", Notes())
