"""Where a run stands. Only its own methods change it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tftrain.run.means import Means
from tftrain.run.origins import Origin

Limits = tuple[int | None, int | None]  # The epochs and the steps that a call asks for, which tell it from others.
Passes = dict[str, tuple[int, int | None]]  # For each role, with the size of that data.
_PHASES_REMEMBERED = 32


class Call(NamedTuple):
    """Where a call that counts its own epochs and steps, as `Model.fit` does, begins in the run."""

    epoch: int = 0
    step: int = 0
    shift: int = 0  # From the call's epochs to the run's.


@dataclass
class Progress:
    seeds: tuple[int, int] = (0, 0)
    epoch: int = 0  # The one under way, or the next.
    step: int = 0
    stopped: bool = False  # By a callback.
    ended: bool = False  # The phase is over: `on_train_end` has fired.
    files: dict[int, list[str]] = field(default_factory=dict)  # Those named by loss, by epoch.
    passes: Passes = field(default_factory=dict)
    stream: tuple[int, int, int | None] | None = None  # Where the epoch begins in endless data.
    validated_step: int = 0
    bad_in_a_row: int = 0
    loaders: dict[str, tuple[Any, ...] | None] = field(default_factory=dict)  # A snapshot of each role's data.
    sample: int | None = None  # The checksum of some rows of the training arrays.
    limits: Limits | None = None  # Of the latest phase.
    finished: dict[Limits, Passes] = field(default_factory=dict)  # The latest phases that have ended.
    optimizer_origin: Origin | None = None  # By which a rerun script's optimizer is known for the same one.

    calls: list[tuple[int, int, int]] = field(default_factory=lambda: [Call()])
    checksums: list[int] = field(default_factory=list)  # Of the weights after each epoch.
    bounds: dict[int, list[int | None]] = field(default_factory=dict)  # Those at the start and the end of each call.
    window: Means = field(default_factory=Means)  # Of the steps since the latest point of the curve by step.
    # Of the epoch under way.
    begun: bool = False
    position: int = 0
    order: tuple[int, bool | str] = (32, True)  # The batch size, and what is shuffled.
    checksum: int | None = None  # Of the latest batch.
    means: Means = field(default_factory=Means)
    rate: float | None = None
    next_rate: list[float | None] | None = None  # One that was changed for a resume, and waits for the epoch's end.
    skipped: int = 0

    def begin_call(self, call: Call) -> None:
        self.calls.append(call)
        self.stopped, self.bad_in_a_row = False, 0

    def end_stream(self) -> None:
        """Data that went on from epoch to epoch starts anew, with its next order."""
        if self.stream and self.stream[2] is not None:
            self.passes["train"], self.loaders["train"] = (self.passes["train"][0] + 1, self.passes["train"][1]), None
        self.stream = None

    def begin_phase(self, limits: Limits, optimizer_origin: Origin | None) -> None:
        self.ended, self.limits, self.optimizer_origin = False, limits, optimizer_origin
        self.finished.pop(limits, None)

    def end_phase(self) -> None:
        assert self.limits is not None
        phases = [*self.finished.items(), (self.limits, dict(self.passes))]
        self.ended, self.finished = True, dict(phases[-_PHASES_REMEMBERED:])

    def set_stopped(self, stopped: bool) -> None:
        self.stopped = bool(stopped)

    def begin_epoch(self, batch_size: int, shuffle: bool | str) -> None:
        self.begun, self.order = True, (batch_size, shuffle)

    def count_steps(self, good: list[bool], bad_in_a_row: int, rates: list[float]) -> None:
        """`rates` are NaN if there is no optimizer. A skipped step's stands only for want of another."""
        self.step, self.position = self.step + len(good), self.position + len(good)
        self.skipped, self.bad_in_a_row = self.skipped + good.count(False), bad_in_a_row
        for is_good, rate in zip(good, rates, strict=True):
            if (is_good or self.rate is None) and not math.isnan(rate):
                self.rate = rate

    def end_window(self) -> dict[str, float]:
        logs, self.window = self.window.result(), Means()
        return logs if self.rate is None else {**logs, "learning_rate": self.rate}

    def stop_at_a_bad_batch(self) -> None:
        """Scripts tell that it was one by the epoch's loss."""
        self.stopped, self.means.latest["loss"] = True, math.nan

    def count_validation(self) -> None:
        self.validated_step = self.step

    def defer_rate(self, rates: list[float | None]) -> None:
        self.next_rate = rates

    def move_to_epoch(self, epoch: int) -> None:
        self.epoch, self.begun, self.position, self.checksum = epoch, False, 0, None
        self.means, self.skipped, self.next_rate = Means(), 0, None

    def note_passes(self, role: str, passes: int, size: int | None) -> None:
        self.passes[role] = passes, size

    def note_position(self, position: int, checksum: int | None) -> None:
        self.position, self.checksum = position, checksum

    def note_checksum(self, checksum: int) -> None:
        self.checksums.append(checksum)

    def note_bound(self, number: int, checksum: int) -> None:
        """A call's first is its start, and its latest its end."""
        self.bounds.setdefault(number, [checksum, None])[1] = checksum

    def note_sample(self, checksum: int | None) -> None:
        self.sample = checksum

    def note_loader(self, role: str, snapshot: tuple[Any, ...] | None) -> None:
        self.loaders[role] = snapshot

    def note_stream(self, place: tuple[int, int, int | None] | None) -> None:
        self.stream = place

    def note_files(self, files: Mapping[int, list[str]]) -> None:
        self.files.update(files)

    def forget_files(self, epochs: Iterable[int]) -> list[str]:
        return [name for epoch in list(epochs) for name in self.files.pop(epoch)]
