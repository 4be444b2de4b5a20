"""What a run writes to its folder, in the order history, weights, state, pruning."""

from __future__ import annotations

import functools
import io
import math
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.checkpoint import state as snapshot
from tftrain.reporting.reporter import Reporter
from tftrain.run.run import Run
from tftrain.storage import atomic, saving, state_file, weights
from tftrain.storage.folder import BEST, LAST, RunFolder
from tftrain.support import trees

_NAMED_BY_LOSS = re.compile(r"ep\d+[\w.-]*\.(h5|state)")


class Keeper:
    """The `stage_` methods copy what they need, and `commit` writes it in the background.

    They do nothing without a folder, or on a worker other than the chief.
    """

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run, self._reporter = run, reporter
        path = run.options.run_dir
        self.folder = None if path is None else RunFolder(path)
        self.writer = self.folder if run.setup.replicas.is_chief else None
        self._jobs: list[Callable[[], None]] = []
        self._copies: dict[int, np.ndarray] = {}
        self.saved_at: Any = None
        self._saved_time = time.monotonic()

    def mark_saved(self) -> None:
        self.saved_at, self._saved_time = self._position(), time.monotonic()

    def has_unsaved_steps(self) -> bool:
        return self._run.progress.step > 0 and self.saved_at != self._position()

    def steps_to_next_save(self) -> int | None:
        every = self._run.options.saving.every_steps
        return every - self._run.progress.step % every if every and self.folder else None

    def state_is_due(self) -> bool:
        options, progress = self._run.options.saving, self._run.progress
        if self.writer is None or not progress.position or not self.has_unsaved_steps():
            return False
        by_steps = options.every_steps is not None and progress.step % options.every_steps == 0
        return by_steps or time.monotonic() - self._saved_time >= (options.every_seconds or math.inf)

    def stage_history(self) -> None:
        if folder := self._staging():
            for name, text in self._run.history._files().items():
                self._jobs.append(functools.partial(atomic.write, folder.path / name, text))

    def stage_weights(self, stems: list[str], averaged: bool = False) -> None:
        """The model's weights as they are now, under each of these names."""
        if stems and (folder := self._staging()):
            first, *others = (folder.path / (stem + self._run.options.saving.suffix) for stem in stems)
            read = compat.read if averaged else self._read
            self._jobs.append(weights.prepare_write(self._run.setup.model, first, read))
            self._jobs += [functools.partial(atomic.copy, first, other) for other in others]

    def stage_epoch(self, epoch: int, logs: dict[str, float], named: bool, averaged: bool) -> None:
        run, stems = self._run, [LAST]
        if named and self.folder:
            stems.insert(0, saving.file_stem(epoch, logs))
            suffixes = [
                run.options.saving.suffix,
                *[state_file.SUFFIX] * run.options.saving.state_with_weights,
            ]
            run.progress.files[epoch] = [stems[0] + suffix for suffix in suffixes]
        self.stage_history()
        self.stage_weights([*stems, *[BEST] * run.improves(logs)], averaged)

    def stage_state(self) -> None:
        if folder := self._staging():
            run, progress, events = self._run, self._run.progress, self._reporter.events
            path = folder.state_path(progress.step, progress.epoch)
            state = {**snapshot.capture(run, self._read), "events": events and events.get_state()}
            self._jobs.append(state_file.prepare_write(path, state))
            for name in () if progress.begun else progress.files.get(progress.epoch - 1, ()):
                if name.endswith(state_file.SUFFIX) and _NAMED_BY_LOSS.fullmatch(name):
                    self._jobs.append(functools.partial(atomic.copy, path, folder.path / name))
            self._jobs.append(functools.partial(folder.record_states, run.options.saving.keep_states))
            self.stage_pruning()
        self.mark_saved()

    def stage_pruning(self) -> None:
        run, files = self._run, self._run.progress.files
        rows = {epoch: row for row, epoch in enumerate(run.history.epoch)}

        def badness(name: str, epoch: int) -> float:
            value = run.history.history[name][rows[epoch]] if name in run.history.history else math.nan
            return -value if run.mode(name) == "max" else value

        if folder := self._staging():
            monitor = run.progress.monitor and run.progress.monitor[0]
            kept = saving.epochs_to_keep(run.options.saving, list(files), monitor, badness)
            names = [name for epoch in set(files) - kept for name in files.pop(epoch)]
            self._jobs.append(functools.partial(folder.delete, list(filter(_NAMED_BY_LOSS.fullmatch, names))))

    def commit(self) -> None:
        jobs, self._jobs, self._copies = self._jobs, [], {}

        def write() -> None:
            while jobs:
                jobs.pop(0)()

        if jobs and self.writer:
            self.writer.background.start(write)

    def save_state(self) -> None:
        with self._reporter.timings("saving"):
            self.stage_state()
            self.commit()

    def save_batch(self, arrays: dict[str, np.ndarray], step: int) -> Path | None:
        if self.writer is None:
            return None
        plain: list[np.ndarray] = []
        trees.pack(list(arrays.values()), plain)
        content = io.BytesIO()
        np.savez(content, **dict(zip(arrays, plain, strict=True)))  # type: ignore[arg-type, unused-ignore]
        path = self.writer.path / f"nonfinite_batch_step{step}.npz"
        atomic.write(path, content.getvalue())
        return path

    def raise_failure(self) -> None:
        if self.writer:
            self.writer.background.raise_failure()

    def wait(self, release: bool) -> None:
        """When a call returns, its files are on disk."""
        self._jobs, self._copies = [], {}
        if self.writer:
            with self._reporter.timings("saving"):
                (self.writer.release if release else self.writer.background.wait)()

    def _position(self) -> tuple[Any, ...]:
        progress = self._run.progress
        return progress.step, progress.epoch, progress.validated_step, progress.stopped, progress.ended

    def _staging(self) -> RunFolder | None:
        if self.writer:
            self.writer.background.wait()  # So that no second copy of the state is made while one is held.
        return self.writer

    def _read(self, variable: Any) -> np.ndarray:
        """A weights file and a state of the same moment share their copies."""
        if id(variable) not in self._copies:
            self._copies[id(variable)] = compat.read(variable)
        return self._copies[id(variable)]
