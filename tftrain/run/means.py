"""The running means of what the steps of a pass log."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tftrain.engine import guard
from tftrain.engine.forward import Forward
from tftrain.support.types import Logs

Column = tuple[str, int]  # A logged name, and which of the terms that add up to it.


@dataclass
class Means:
    """Means over a pass, each over what its values count."""

    samples: int = 0
    sums: dict[Column, float] = field(default_factory=dict)
    counts: dict[Column, float] | None = field(default_factory=dict)  # None: all are means over the samples.
    latest: dict[str, float] = field(default_factory=dict)  # Metrics, which keep their own sums.

    def add(self, forward: Forward, records: np.ndarray, batch_samples: int, metrics: Logs) -> None:
        names, rows = forward.columns, records[:, guard.VALUES :]
        columns = [(name, names[:place].count(name)) for place, name in enumerate(names)]
        values, counts = np.hsplit(rows, 2)
        with np.errstate(invalid="ignore", over="ignore"):
            _add_rows(self.sums, columns, values * (batch_samples if self.counts is None else counts))
        if self.counts is not None:
            _add_rows(self.counts, columns, counts)
        self.samples += batch_samples * len(rows)
        if len(rows):
            self.latest.update({name: float(rows[-1, names.index(name)]) for name in forward.running})
        self.latest.update(metrics)

    def result(self) -> dict[str, float]:
        means = dict.fromkeys((name for name, _ in self.sums), 0.0 if self.samples else math.nan)
        for column, total in self.sums.items():
            count = self.samples if self.counts is None else self.counts[column]
            means[column[0]] += total / count if count else 0.0
        return {**means, **self.latest}


def _add_rows(totals: dict[Column, float], columns: list[Column], rows: np.ndarray) -> None:
    """Row by row, so that the result does not depend on how the steps fell into dispatches."""
    before = [[totals.get(column, 0.0) for column in columns]]
    totals.update(zip(columns, np.add.accumulate(np.concatenate([before, rows]))[-1].tolist(), strict=True))


def by_name(names: Sequence[str], rows: np.ndarray) -> dict[str, np.ndarray]:
    """Each step's own values."""
    return {name: rows[:, [at for at, own in enumerate(names) if own == name]].sum(axis=1) for name in names}
