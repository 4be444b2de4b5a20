"""The errors and warnings that tftrain raises."""

from __future__ import annotations

import inspect
import os
import warnings
from pathlib import Path
from types import FrameType


class TrainingError(Exception):
    """The base class of tftrain's errors."""


class DataError(TrainingError, ValueError):
    """The data cannot be trained on as it was given."""


class CheckpointError(TrainingError):
    """A weights file, a state or a run folder cannot be read or written."""


class NonFiniteError(TrainingError):
    """A batch gave a non-finite loss or gradient. That batch changed nothing.

    `epoch` and `step` count from 1, and `step` counts over the whole run. `batch_path` is the saved
    batch, or None without a run folder.
    """

    def __init__(self, message: str, epoch: int = 0, step: int = 0, batch_path: Path | None = None) -> None:
        super().__init__(message)
        self.epoch = epoch
        self.step = step
        self.batch_path = batch_path


def warn(message: str) -> None:
    """Warn, pointing at the user's line rather than at ours."""
    package = os.path.dirname(__file__) + os.sep
    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, UserWarning, stacklevel=level)
