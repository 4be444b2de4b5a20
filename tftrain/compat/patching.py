"""Replacing an attribute of another library's object for a while."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """Keras never sees the assignment, so it tracks and saves nothing of it."""
    before = {name: vars(owner)[name] for name in replacements if name in vars(owner)}
    put = functools.partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    remove = functools.partial(delattr, owner) if isinstance(owner, type) else vars(owner).__delitem__
    for name, value in replacements.items():
        put(name, value)
    try:
        yield
    finally:
        for name in replacements:
            if name in before:
                put(name, before[name])
            elif name in vars(owner):
                remove(name)
