"""Where a run stands. It is plain data, and is saved as it is."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass
class Means:
    """Means over the samples of a pass."""

    samples: int = 0
    sums: dict[str, float] = field(default_factory=dict)
    latest: dict[str, float] = field(default_factory=dict)  # Metrics, which keep their own sums.

    def add(self, names: Sequence[str], rows: np.ndarray, batch_samples: int, running: Collection[str]) -> None:
        """Row by row, so that the result does not depend on how the steps fell into calls."""
        before = [[self.sums.get(name, 0.0) for name in names]]
        with np.errstate(invalid="ignore", over="ignore"):
            totals = np.add.accumulate(np.concatenate([before, rows * batch_samples]))[-1]
        self.sums.update(zip(names, totals.tolist(), strict=True))
        self.samples += batch_samples * len(rows)
        if len(rows):
            self.latest.update({name: float(rows[-1, names.index(name)]) for name in running})

    def result(self) -> dict[str, float]:
        means = {name: total / self.samples if self.samples else math.nan for name, total in self.sums.items()}
        return {**means, **self.latest}


@dataclass
class Progress:
    seeds: tuple[int, int] = (0, 0)
    epoch: int = 0  # The one under way, or the next.
    step: int = 0
    stopped: bool = False  # By a callback.
    ended: bool = False  # The phase is over: `on_train_end` has fired.
    monitor: tuple[str, str] | None = None
    best: float | None = None
    files: dict[int, list[str]] = field(default_factory=dict)  # Those named by loss, by epoch.
    passes: dict[str, tuple[int, int | None]] = field(default_factory=dict)  # With the size of that data.
    validated_step: int = 0
    bad_in_a_row: int = 0

    # Of the epoch under way.
    begun: bool = False
    position: int = 0
    order: tuple[int, bool] = (32, True)  # The batch size, and whether arrays are shuffled.
    checksum: int | None = None
    means: Means = field(default_factory=Means)
    rate: float | None = None
    next_rate: float | None = None  # A rate that was changed for a resume, and waits for the epoch's end.
    skipped: int = 0

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Progress:
        return cls(**{**state, "means": Means(**state["means"])})

    def finish_epoch(self) -> None:
        self.epoch += 1
        self.begun, self.position, self.checksum, self.means, self.skipped = False, 0, None, Means(), 0
