"""What a run writes to its folder, and when it is due."""

import contextlib
import io
import math
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from tftrain import compat
from tftrain.checkpoint import state
from tftrain.checkpoint.writer import Delete, Put, Writer
from tftrain.compat.types import Variable
from tftrain.history import as_files
from tftrain.reporting.reporter import Reporter
from tftrain.run.run import Run
from tftrain.storage import atomic, saving, state_file, weights
from tftrain.storage.folder import BEST, LAST, RunFolder
from tftrain.support import trees
from tftrain.support.types import Logs

_NAMED_BY_LOSS = re.compile(r"ep\d+[\w.-]*\.(h5|state)")


class Saver:
    """The `add_` methods copy what they need, and the end of a `with saver.collecting()` hands it all to the writer.

    They do nothing without a folder, or on a worker other than the chief.
    """

    def __init__(self, run: Run, reporter: Reporter) -> None:
        self._run, self._reporter, self._writer = run, reporter, Writer()
        path = run.options.run_dir
        self.folder = None if path is None else RunFolder(path, before_release=self._writer.wait)
        self.own_folder = self.folder if run.learner.replicas.is_chief else None
        self._records: list[Put | Delete] = []
        self._copies: dict[int, np.ndarray] = {}
        self.mark_saved()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
            if self._records:
                self._writer.start(self._records)
        finally:
            self._records, self._copies = [], {}

    def mark_saved(self, path: Path | None = None) -> None:
        self._saved_at, self._saved_path, self._saved_time = self._position(), path, time.monotonic()

    def has_unsaved_steps(self) -> bool:
        lost = self._saved_path is not None and self._writer.has_lost(self._saved_path)
        return self._run.progress.step > 0 and (lost or self._saved_at != self._position())

    def steps_to_next_save(self) -> int | None:
        every = self._run.options.saving.every_steps
        return every - self._run.progress.step % every if every and self.folder else None

    def state_is_due(self) -> bool:
        """Also where a write that has failed surfaces."""
        self._writer.raise_failure()
        options, progress = self._run.options.saving, self._run.progress
        if self.own_folder is None or not progress.position or not self.has_unsaved_steps():
            return False
        by_steps = options.every_steps is not None and progress.step % options.every_steps == 0
        return by_steps or time.monotonic() - self._saved_time >= (options.every_seconds or math.inf)

    def add_history(self) -> None:
        if folder := self._ready_folder():
            self._records += [Put(folder.path / name, text) for name, text in as_files(self._run.history).items()]

    def add_weights(self, stems: Sequence[str]) -> None:
        """The model's weights as they are now, under each of these names."""
        if stems and (folder := self._ready_folder()):
            first, *others = (folder.path / (stem + self._run.options.saving.suffix) for stem in stems)
            read = compat.read if self._run.final_weights.optimizer_replaces() else self._read
            with self._reporter.timings("saving"):
                self._records.append(Put(first, weights.encode(self._run.model, first, read)))
            self._records += [Put(other, first) for other in others]

    def add_epoch(self, logs: Logs, named_by_loss: bool) -> None:
        """The history and the weights of the epoch that has just finished."""
        run, options, epoch, stems = self._run, self._run.options.saving, self._run.progress.epoch - 1, [LAST]
        if named_by_loss and self.folder:
            stems.insert(0, saving.file_stem(epoch, logs))
            suffixes = [options.suffix, *[state_file.SUFFIX] * options.state_with_weights]
            run.progress.note_files({epoch: [stems[0] + suffix for suffix in suffixes]})
        self.add_history()
        self.add_weights([*stems, *[BEST] * run.monitor.improves(logs)])

    def add_state(self) -> None:
        """And the pruning, which is safe only after it."""
        path, progress, events = None, self._run.progress, self._reporter.events
        if folder := self._ready_folder():
            path = folder.state_path(progress.step, progress.epoch)
            with self._reporter.timings("saving"):
                content = {**state.capture(self._run, self._read), "events": events and events.get_state()}
                self._records.append(Put(path, state_file.encode(content)))
            own = filter(_NAMED_BY_LOSS.fullmatch, () if progress.begun else progress.files.get(progress.epoch - 1, ()))
            self._records += [Put(folder.path / name, path) for name in own if name.endswith(state_file.SUFFIX)]
            self.add_index(path)
            self.add_pruning()
        self.mark_saved(path)

    def add_index(self, new_state: Path | None = None) -> None:
        if folder := self._ready_folder():
            path, text, older = folder.index_of(self._run.options.saving.keep_states, new_state)
            self._records += [Put(path, text), *map(Delete, older)]

    def add_pruning(self) -> None:
        run, logged = self._run, self._run.history.history
        rows = {epoch: row for row, epoch in enumerate(run.history.epoch)}

        def badness(name: str, epoch: int) -> float:
            value = logged[name][rows[epoch]] if name in logged else math.nan
            return -value if run.monitor.mode(name) == "max" else value

        if folder := self.own_folder:
            epochs, goal = list(run.progress.files), run.monitor.goal
            kept = saving.epochs_to_keep(run.options.saving, epochs, goal and goal[0], badness)
            names = run.progress.forget_files(set(epochs) - kept)
            self._records += [Delete(folder.path / name) for name in filter(_NAMED_BY_LOSS.fullmatch, names)]

    def save_batch(self, arrays: dict[str, np.ndarray], step: int) -> Path | None:
        if self.own_folder is None:
            return None
        plain: list[np.ndarray] = []
        trees.pack(list(arrays.values()), plain)
        content = io.BytesIO()
        np.savez(content, **dict(zip(arrays, plain, strict=True)))  # type: ignore[arg-type, unused-ignore]
        path = self.own_folder.path / f"nonfinite_batch_step{step}.npz"
        atomic.write(path, content.getvalue())
        return path

    def wait(self, release: bool = False) -> None:
        """Until all files are on disk."""
        if self.own_folder:
            with self._reporter.timings("saving"):
                (self.own_folder.release if release else self._writer.wait)()

    def _ready_folder(self) -> RunFolder | None:
        self.wait()  # So that no second copy of the state is made while one is held.
        return self.own_folder

    def _position(self) -> tuple[int, ...]:
        progress = self._run.progress
        return progress.step, progress.epoch, progress.validated_step, progress.stopped, progress.ended

    def _read(self, variable: Variable) -> np.ndarray:
        """A weights file and a state of the same moment share their copies."""
        if id(variable) not in self._copies:
            self._copies[id(variable)] = compat.read(variable)
        return self._copies[id(variable)]
