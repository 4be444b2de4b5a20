"""What an object holds, at any depth, and a copy of that.

`copy.deepcopy` would copy a library's objects too, and leave a closure tied to the original.
"""

import copy
import functools
import sys
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

Contents = dict[Any, Any]  # By key, index or attribute name.
Graph = dict[int, tuple[Any, Contents]]  # Each object with its contents, by its `id`.
_LIBRARIES = frozenset({"keras", "tf_keras", "tensorflow", "numpy", "pandas", "tftrain", *sys.stdlib_module_names})


def contents(value: Any) -> Contents:
    """Of a container, a function or a user's plain object. All else holds nothing."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple, set, deque)):
        return dict(enumerate(value))
    if isinstance(value, MethodType):
        return dict(enumerate([value.__func__, value.__self__]))
    if isinstance(value, functools.partial):
        return dict(enumerate([value.func, value.args, value.keywords]))
    if isinstance(value, FunctionType):
        return dict(enumerate(value.__closure__ or ()))
    if isinstance(value, CellType):
        return {} if value == CellType() else {0: value.cell_contents}
    return dict(vars(value)) if is_plain_object(value) else {}


def is_plain_object(value: object) -> bool:
    kind: type = type(value)
    return (kind is SimpleNamespace or _is_users(kind)) and hasattr(value, "__dict__")


def is_mutable(value: object) -> bool:
    return isinstance(value, (Mapping, list, set, deque, CellType)) or is_plain_object(value)


def reach(root: Any, contents_of: Callable[[Any], Contents] = contents) -> Graph:
    """Depth first."""
    graph: Graph = {}
    pending = [root]
    while pending:
        if id(value := pending.pop()) not in graph:
            graph[id(value)] = value, contents_of(value)
            pending += reversed(graph[id(value)][1].values())
    return graph


def copied(value: Any, graph: Graph, copies: dict[int, Any]) -> Any:
    """With the contents that `graph` gives it. `copies` has what stands for each object so far, by its `id`."""
    if id(value) in copies:
        return copies[id(value)]
    own = graph[id(value)][1]
    if is_mutable(value):
        twin = copies[id(value)] = _blank(value)  # Before its contents, which may lead back to it.
        for key, item in own.items():
            put(twin, key, copied(item, graph, copies))
        return twin
    items = [copied(item, graph, copies) for item in own.values()]
    return value if list(map(id, items)) == list(map(id, own.values())) else _made_of(items, like=value)


def put(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, CellType):
        holder.cell_contents = value
    elif isinstance(holder, set):
        holder.add(value)
    elif isinstance(holder, (list, deque)) and key >= len(holder):
        holder.append(value)
    else:
        _by_key(holder)[key] = value


def remove(holder: Any, key: Any) -> None:
    del _by_key(holder)[key]


@functools.lru_cache(maxsize=1024)
def _is_users(kind: type) -> bool:
    bases = [base for base in kind.__mro__ if base.__name__ not in ("object", "ABC", "Generic")]
    return bool(bases) and _LIBRARIES.isdisjoint(str(base.__module__).partition(".")[0] for base in bases)


def _by_key(holder: Any) -> Any:
    return holder if isinstance(holder, (MutableMapping, list, deque)) else vars(holder)


def _blank(value: Any) -> Any:
    """Keras's own kinds of list and dict would report to the original's owner, so they become plain ones."""
    if isinstance(value, (list, set, CellType)):
        return [] if isinstance(value, list) else set() if isinstance(value, set) else CellType()
    if isinstance(value, Mapping) and not (isinstance(value, dict) and type(value).__module__ == "collections"):
        return {}
    twin = copy.copy(value)
    _by_key(twin).clear()
    return twin


def _made_of(items: list[Any], like: Any) -> Any:
    if isinstance(like, tuple):
        return getattr(like, "_make", tuple)(items)
    if isinstance(like, MethodType):
        return MethodType(*items)
    if isinstance(like, functools.partial):
        return functools.partial(items[0], *items[1], **items[2])
    function = FunctionType(like.__code__, like.__globals__, like.__name__, like.__defaults__, tuple(items))
    function.__kwdefaults__ = like.__kwdefaults__
    return function
