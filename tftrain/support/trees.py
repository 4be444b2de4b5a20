"""Nested values as JSON plus a list of arrays, so that storing or sending them needs no pickle."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

_LONG = 32  # A longer list of numbers, such as a history, goes as an array, which is many times faster.


def pack(tree: Any, arrays: list[np.ndarray]) -> Any:
    """JSON for a tree of dicts, lists, tuples, numbers, text, bytes and arrays. Its arrays go into `arrays`."""
    if isinstance(tree, np.generic) and tree.dtype.kind in "biuf":
        return tree.item()
    if tree is None or isinstance(tree, (bool, int, float, str)):
        return tree
    if isinstance(tree, Mapping):
        return {"dict": [[pack(key, arrays), pack(value, arrays)] for key, value in tree.items()]}
    if isinstance(tree, bytes):
        return {"bytes": pack(np.frombuffer(tree, np.uint8), arrays)}
    if isinstance(tree, (list, tuple)):
        items = {"list": pack(np.array(tree), arrays)} if _is_long(tree) else [pack(item, arrays) for item in tree]
        return {"tuple": items} if isinstance(tree, tuple) else items
    if not hasattr(tree, "__array__"):
        raise TypeError(f"a {type(tree).__name__} cannot be stored; use numbers, text, arrays, lists or dicts")
    array = np.asarray(tree)
    if array.dtype == object:
        if not all(isinstance(item, (bytes, str)) for item in array.flat):
            raise TypeError("an array of Python objects cannot be stored")
        texts = [item.encode() if isinstance(item, str) else item for item in array.flat]
        array = np.array(texts, dtype=bytes).reshape(array.shape)
    arrays.append(array)
    return {"array": len(arrays) - 1}


def unpack(packed: Any, array: Callable[[int], Any]) -> Any:
    """The inverse of `pack`. `array` gives the array with a number."""
    if isinstance(packed, list):
        return [unpack(item, array) for item in packed]
    if not isinstance(packed, dict):
        return packed
    if "array" in packed:
        return array(packed["array"])
    if "bytes" in packed:
        return unpack(packed["bytes"], array).tobytes()
    if "list" in packed:
        return unpack(packed["list"], array).tolist()
    if "tuple" in packed:
        return tuple(unpack(packed["tuple"], array))
    return {unpack(key, array): unpack(value, array) for key, value in packed["dict"]}


def _is_long(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items)) if len(items) > _LONG else None
    return kinds == {float} or (kinds == {int} and min(items) >= -(2**63) and max(items) < 2**63)
