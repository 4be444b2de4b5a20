"""Undoing changes to variables."""

import contextlib
import copy
from collections.abc import Iterable
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.compat.types import Variable


class Stash(contextlib.AbstractContextManager["Stash"]):
    """Puts variables back as they were when they were added."""

    def __init__(self, variables: Iterable[Variable] = ()) -> None:
        self._kept: dict[int, tuple[Any, Any]] = {}
        self._attributes: dict[int, tuple[Any, dict[str, Any]]] = {}
        self.add(variables)

    def add(self, variables: Iterable[Variable]) -> None:
        for replica_copy in (c for variable in variables for c in compat.copies(variable)):
            if id(replica_copy) not in self._kept:
                self._kept[id(replica_copy)] = replica_copy, replica_copy.read_value()

    def add_metrics(self, metrics: Iterable[Any]) -> None:
        """With what a subclass has collected in Python."""
        for metric in metrics:
            self.add(metric.variables)
            if not compat.is_stock(type(metric)) and id(metric) not in self._attributes:
                self._attributes[id(metric)] = metric, _copied(compat.users_attributes(metric))

    def changed(self, variable: Variable) -> bool:
        replica_copy = compat.copies(variable)[0]
        return not np.array_equal(replica_copy, self._kept[id(replica_copy)][1])

    def discard(self, variables: Iterable[Variable]) -> None:
        for replica_copy in (c for variable in variables for c in compat.copies(variable)):
            del self._kept[id(replica_copy)]

    def put_back(self) -> None:
        for variable, value in self._kept.values():
            variable.assign(value, read_value=False)
        for metric, attributes in self._attributes.values():
            vars(metric).update(_copied(attributes))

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
