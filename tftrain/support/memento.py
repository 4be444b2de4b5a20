"""What an object holds in Python at one moment, and the way back to it."""

import pickle
import random
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from tftrain.support import holdings

_ABSENT = object()
# How to get and to set the state of what changes in place without being a container.
_STATES: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    np.ndarray: (lambda array: None if array.dtype.hasobject else array, np.copyto),
    np.random.Generator: (lambda g: g.bit_generator.state, lambda g, state: setattr(g.bit_generator, "state", state)),
    np.random.RandomState: (lambda g: g.get_state(legacy=False), np.random.RandomState.set_state),
    random.Random: (random.Random.getstate, random.Random.setstate),
}


class Memento:
    def __init__(self, root: Any, contents_of: Callable[[Any], holdings.Contents]) -> None:
        self._graph, self._contents_of = list(holdings.reach(root, contents_of).values()), contents_of
        self._states = [(value, _state(value)) for value, _ in self._graph if type(value) in _STATES]

    def changes(self) -> list[tuple[Any, Any]]:
        """Each holder with a key that has changed. An array or a random generator has the key None."""
        found = [(value, None) for value, state in self._states if _state(value) != state]
        for holder, then in self._graph:
            now = self._contents_of(holder)
            found += [(holder, key) for key in then | now if then.get(key, _ABSENT) is not now.get(key, _ABSENT)]
        return found

    def put_back(self) -> None:
        """In place, so that all references stay valid."""
        for value, state in self._states:
            if _state(value) != state:
                _STATES[type(value)][1](value, pickle.loads(state))
        for holder, then in self._graph:
            if isinstance(holder, (set, deque)):
                holder.clear()
            now = self._contents_of(holder)
            for key in reversed([key for key in now if key not in then]):
                holdings.remove(holder, key)
            for key in [key for key in then if now.get(key, _ABSENT) is not then[key]]:
                holdings.put(holder, key, then[key])


def _state(value: Any) -> bytes:
    return pickle.dumps(_STATES[type(value)][0](value))
