"""Names for the recurring types that need no TensorFlow. `compat.types` has the others."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

StrPath: TypeAlias = str | os.PathLike[str]
Logs: TypeAlias = dict[str, float]
State: TypeAlias = dict[str, Any]  # A tree of numbers, text and arrays, as `support.trees` stores it.
RateFunction: TypeAlias = Callable[[float], float]
