"""Undoing what an eager update changes in Python."""

from collections.abc import Sequence
from typing import Any

from tftrain.compat import optimizers
from tftrain.compat.optimizers import is_keras_optimizer, optimizer_is_built
from tftrain.compat.version import keras
from tftrain.support import holdings
from tftrain.support.holdings import Contents
from tftrain.support.memento import Memento
from tftrain.support.notes import notes


class RulesMemento(Memento):
    """Of optimizers and constraints. What is within a closure is somebody else's."""

    def __init__(self, rules: Sequence[Any]) -> None:
        held = [part for rule in rules for part in optimizers.all_optimizers(rule)]
        self._records = [(notes(part), notes(part).built) for part in held]
        # An optimizer that a wrapper builds at its first use stays built, since Keras offers no way back.
        self._unbuilt = {id(part) for part in held if not optimizer_is_built(part)} - set(map(id, rules))
        super().__init__(list(rules), self._held)

    def put_back(self) -> None:
        super().put_back()
        for own, built in self._records:
            own.built = built

    def _held(self, value: Any) -> Contents:
        if id(value) in self._unbuilt:
            return {}
        if is_keras_optimizer(value):  # On Keras 2, `add_variable` may lengthen that list at any time.
            return optimizers.settings_of(value) | {k: v for k, v in vars(value).items() if k == "_variables"}
        if isinstance(value, keras.constraints.Constraint):
            return dict(vars(value))
        return holdings.contents(value) if holdings.is_mutable(value) or isinstance(value, tuple) else {}
