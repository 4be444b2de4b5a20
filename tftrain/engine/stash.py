"""Undoing changes to variables."""

import contextlib
import copy
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Model, Tensors, Variable


class Stash(contextlib.AbstractContextManager["Stash"]):
    """Puts variables back as they were when they were added."""

    def __init__(self, variables: Iterable[Variable] = ()) -> None:
        self._kept: dict[int, tuple[Any, Any]] = {}
        self._attributes: dict[int, tuple[Any, dict[str, Any]]] = {}
        self._rules: dict[int, compat.RulesMemento] = {}
        self.add(variables)

    def add(self, variables: Iterable[Variable]) -> None:
        for replica_copy in (c for variable in variables for c in compat.copies(variable)):
            if id(replica_copy) not in self._kept:
                self._kept[id(replica_copy)] = replica_copy, replica_copy.read_value()

    def adding_new(self) -> contextlib.AbstractContextManager[None]:
        """Adds each variable that is made meanwhile, with its first value."""

        def note(create: Callable[..., Variable], **options: Any) -> Variable:
            variable = create(**options)
            with tf.init_scope():
                self.add([variable])
            return variable

        return tf.variable_creator_scope(note)

    def add_metrics(self, metrics: Iterable[Any]) -> None:
        """With what a subclass has collected in Python."""
        for metric in metrics:
            self.add(metric.variables)
            if not compat.is_stock(type(metric)) and id(metric) not in self._attributes:
                self._attributes[id(metric)] = metric, _copied(compat.users_attributes(metric))

    def add_rules(self, rules: Iterable[Any]) -> None:
        """What optimizers and constraints hold in Python."""
        self._rules |= {id(rule): compat.RulesMemento([rule]) for rule in rules if id(rule) not in self._rules}

    def changed(self, variable: Variable) -> bool:
        replica_copy = compat.copies(variable)[0]
        return not np.array_equal(replica_copy, self._kept[id(replica_copy)][1])

    def discard(self, variables: Iterable[Variable]) -> None:
        for replica_copy in (c for variable in variables for c in compat.copies(variable)):
            del self._kept[id(replica_copy)]

    def holds(self, variable: Variable) -> bool:
        return id(compat.copies(variable)[0]) in self._kept

    def put_back(self, only: Iterable[Variable] | None = None) -> None:
        wanted = self._kept if only is None else [id(c) for variable in only for c in compat.copies(variable)]
        for variable, value in map(self._kept.__getitem__, wanted):
            variable.assign(value, read_value=False)
        for metric, attributes in self._attributes.values():
            vars(metric).update(_copied(attributes))
        for memento in reversed(self._rules.values()):  # Of what two hold, the earlier memento counts.
            memento.put_back()

    def __exit__(self, *error: object) -> None:
        self.put_back()


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    def copied(value: Any) -> Any:
        if isinstance(value, dict):
            return copy.copy(value) if type(value).__module__ == "collections" else dict(value)
        if isinstance(value, (list, set)):
            return list(value) if isinstance(value, list) else set(value)
        return value.copy() if isinstance(value, np.ndarray) else value

    return {name: copied(value) for name, value in attributes.items()}


def build_by_calling(model: Model, x: Tensors) -> None:
    """What every call changes, such as a counter or a layer's memory, is put back. What only building does stays."""

    def variables() -> list[Variable]:
        return [*compat.variable_weights(model), *(compat.random_states(model) if compat.KERAS_3 else ())]

    first = Stash(variables())
    with first.adding_new():
        model(x, training=False)
    if moved := [variable for variable in variables() if first.holds(variable) and first.changed(variable)]:
        built = Stash(moved)
        model(x, training=False)
        first.put_back(filter(built.changed, moved))
