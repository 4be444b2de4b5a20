"""Replacing an attribute of another library's object for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def patched(owner: Any, **replacements: Any) -> Iterator[None]:
    """Keras never sees the assignment, so it tracks and saves nothing of it."""
    held = vars(owner)
    before = {name: held[name] for name in replacements if name in held}
    held.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            held.pop(name, None)
        held.update(before)
