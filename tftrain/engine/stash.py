"""Undoing changes to variables."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from tftrain import compat


class Stash(contextlib.AbstractContextManager["Stash"]):
    """Puts variables back as they were when they were added."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[Any, Any]] = {}

    def add(self, variables: Iterable[Any]) -> None:
        for replica_copy in (c for variable in variables for c in compat.copies(variable)):
            if id(replica_copy) not in self._kept:
                self._kept[id(replica_copy)] = replica_copy, replica_copy.read_value()

    def put_back(self) -> None:
        for variable, value in self._kept.values():
            variable.assign(value, read_value=False)

    def __exit__(self, *error: object) -> None:
        self.put_back()
