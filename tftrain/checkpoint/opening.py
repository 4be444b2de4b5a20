"""How a call finds its run: from memory, from the folder, or anew."""

from __future__ import annotations

import json
import platform
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tftrain
from tftrain import compat
from tftrain.checkpoint import state as snapshot
from tftrain.checkpoint.saver import Keeper
from tftrain.checkpoint.state import State
from tftrain.errors import CheckpointError
from tftrain.reporting.reporter import Reporter
from tftrain.reporting.tensorboard import EventFiles
from tftrain.run import freezing
from tftrain.run.options import Request, as_setting, differences
from tftrain.run.run import Run
from tftrain.storage import atomic, state_file, weights
from tftrain.storage.folder import BEST, CONFIG, LOG, TENSORBOARD, RunFolder

_RATE = "optimizer.learning_rate"
_WAIT_FOR_THE_EPOCHS_END = ("batch_size", "shuffle", _RATE)


@dataclass
class ClassicStart:
    """The classic loop names its epoch, and `resume()` has restored the weights already, or not."""

    epoch: int
    resumed: tuple[Path, State] | None
    has_weights: bool


class Opener:
    def __init__(self, run: Run, keeper: Keeper, reporter: Reporter) -> None:
        self._run, self._keeper, self._reporter = run, keeper, reporter
        self.is_live = False
        self._config: str | None = None
        self.classic: ClassicStart | None = None
        self.pretrained: dict[str, Any] | None = None  # Loaded when a run starts from nothing.

    def open(self, request: Request) -> bool:
        """Returns whether the run goes on from memory."""
        folder, classic = self._keeper.folder, self.classic
        self._run.settings.update(_call_settings(request), versions=_versions())
        from_memory = self.is_live and (
            classic.epoch >= self._run.progress.epoch if classic else request.resume is True
        )
        if folder is not None:
            if from_memory:
                self.reacquire()
            else:
                self._on_chief(folder.acquire)
            if self._keeper.writer:
                self._reporter.log_to(folder.path / LOG)
        if from_memory:
            self._open_events(None)
            self._write_config()
            return True
        self.is_live, self._config = False, None
        if folder is not None:
            self._check_shared(folder)
        found = self._find_state(request)
        if found is None:
            self._start(classic.epoch if classic else 0)
        else:
            self._resume(*found, request)
        self._keeper.mark_saved()
        self.is_live = True
        self._write_config()
        return False

    def _write_config(self) -> None:
        if self._keeper.writer:
            text = json.dumps(self._run.settings, indent=2, ensure_ascii=False) + "\n"
            if text != self._config:
                atomic.write(self._keeper.writer.path / CONFIG, text)
            self._config = text

    def reacquire(self) -> None:
        if writer := self._keeper.writer:
            writer.acquire()
            if writer.was_taken_over():
                raise CheckpointError(
                    f"Another run has written to {writer.path} since this one did. To go on from what is there, "
                    "make a new Trainer, or call resume()."
                )

    def _find_state(self, request: Request) -> tuple[Path, State] | None:
        folder, classic = self._keeper.folder, self.classic
        if isinstance(request.resume, Path):
            if request.resume.is_dir():
                if (found := RunFolder(request.resume).newest_state()) is None:
                    raise CheckpointError(f"resume={str(request.resume)!r} is a folder without a state.")
                return found
            return request.resume, state_file.read(request.resume)
        if folder is None or not request.resume:
            return None
        if classic is None:
            return folder.newest_state()
        found = classic.resumed or (folder.newest_state() if classic.epoch and folder.state_names() else None)
        return found if found and classic.epoch >= found[1]["progress"]["epoch"] else None

    def _start(self, epoch: int) -> None:
        if self.pretrained is not None:
            weights.load_weights(self._run.setup.model, **self.pretrained)
        if writer := self._keeper.writer:
            if writer.has_files_of_a_run() and not writer.is_unsaved_start():
                self._set_aside(writer, "Starting over")
            writer.record_states(keep=1)
        self._run.start(epoch)
        self._open_events({})

    def _resume(self, path: Path, state: State, request: Request) -> None:
        run, classic, saved = self._run, self.classic, state["progress"]
        if classic and not classic.resumed:
            snapshot.restore_records(run, state)
            run.new_phase = True
            self._reporter.say(
                f"Continuing the history in {path.parent.parent}. resume() was not called, so the model and "
                "the optimizer are taken as they are."
            )
        else:
            freezing.apply(run.frozen, saved["epoch"] - (not saved["begun"]))
            changes = self._changes(state)
            stage_differs = state["trainable"] != run.setup.trainable() or any(
                name.startswith("optimizer") for name, _, _ in changes
            )
            run.new_phase = bool(classic and saved["ended"] and stage_differs)
            given_rate = run.rate.read()
            snapshot.restore(run, state, path, not (classic and classic.has_weights), not run.new_phase)
            within = f", after {saved['position']} of its batches" * bool(saved["position"])
            fresh = " A new phase begins, with a fresh optimizer." * run.new_phase
            self._reporter.say(f"Resuming at epoch {saved['epoch'] + 1}{within}, from {path}.{fresh}")
            self._apply_changes(changes, given_rate)
        chosen = isinstance(request.resume, Path)
        run.progress.stopped &= not chosen
        run.setup.replicas.workers.gather(None)  # All have read the state before the chief changes the folder.
        if writer := self._keeper.writer:
            self._tidy(writer, path, chosen)
        self._open_events(state["events"] or {})

    def _changes(self, state: State) -> list[tuple[str, Any, Any]]:
        settings, saved = self._run.settings, state["settings"]
        main = self._run.setup.updaters.get("")
        if main and saved["optimizer"] and compat.optimizer_is_built(main.optimizer):
            # An optimizer that has been trained with has the rate it reached, not one that the user chose.
            settings["optimizer"]["learning_rate"] = saved["optimizer"].get("learning_rate")
        changes = differences(saved, settings)
        settings["seed"] = saved["seed"]
        return changes

    def _apply_changes(self, changes: list[tuple[str, Any, Any]], given_rate: list[float | None]) -> None:
        run = self._run
        for name, saved, now in changes:
            applies = "the new value applies"
            if name == "seed":
                applies = "the saved value applies"
            elif name == _RATE and run.rate.schedule is not None:
                applies = "the schedule applies"
            elif name in _WAIT_FOR_THE_EPOCHS_END and run.progress.begun:
                applies = "the saved value applies to this epoch, and the new one after it"
                run.progress.next_rate = given_rate if name == _RATE else run.progress.next_rate
            elif name == _RATE:
                run.rate.write(given_rate)
            saved, now = (f"{value:.6g}" if isinstance(value, float) else value for value in (saved, now))
            self._reporter.say(f"Changed: {name} was {saved} and is now {now}; {applies}.")

    def _tidy(self, writer: RunFolder, path: Path, chosen: bool) -> None:
        """Make the folder agree with the state that the run goes on from."""
        progress, keeper = self._run.progress, self._keeper
        newest = [writer.states / name for name in writer.state_names()[-1:]]
        if chosen and [path.resolve()] != [state.resolve() for state in newest]:
            if writer.has_files_of_a_run():
                self._set_aside(writer, "Going on from an earlier state")
            if writer.path.resolve() not in path.resolve().parents:
                progress.files.clear()  # They are another folder's.
            self._recover_best(writer)
            keeper.stage_history()
            keeper.stage_state()
        else:
            writer.shelve_newer_states(path.name)
            writer.record_states(self._run.options.saving.keep_states)
            keeper.stage_history()
            keeper.stage_pruning()
        keeper.commit()

    def _recover_best(self, writer: RunFolder) -> None:
        progress, history = self._run.progress, self._run.history
        names = progress.files.get(history.best_epoch(), []) if progress.monitor else []  # type: ignore[arg-type]
        if names and (writer.path / Path(names[0]).name).is_file():
            atomic.copy(writer.path / Path(names[0]).name, writer.path / (BEST + self._run.options.saving.suffix))
        else:
            progress.best = None

    def _set_aside(self, writer: RunFolder, why: str) -> None:
        self._reporter.close(phase_ended=True)
        archive = writer.set_aside()
        self._reporter.say(f"{why}. The earlier run's state, history and best weights are now in {archive}.")

    def _open_events(self, sizes: dict[str, int] | None) -> None:
        writer, reporter = self._keeper.writer, self._reporter
        if reporter.events is not None and (sizes is not None or not self._run.options.tensorboard):
            reporter.events.close()
            reporter.events = None
        if writer and self._run.options.tensorboard and reporter.events is None:
            reporter.events = EventFiles(writer.path / TENSORBOARD, sizes)

    def _on_chief(self, action: Callable[[], None]) -> None:
        """If it fails, every worker raises."""
        replicas = self._run.setup.replicas
        try:
            if replicas.is_chief:
                action()
        except CheckpointError as error:
            replicas.workers.gather(str(error))
            raise
        if failure := replicas.workers.gather(None)[0]:
            raise CheckpointError(f"On the chief: {failure}")

    def _check_shared(self, folder: RunFolder) -> None:
        workers = self._run.setup.replicas.workers
        if workers.count == 1:
            return
        probe = folder.states / (atomic.TEMPORARY_PREFIX + workers.gather(uuid.uuid4().hex)[0])
        self._on_chief(lambda: atomic.write(probe, ""))
        blind = [str(index) for index, sees in enumerate(workers.gather(probe.exists())) if not sees]
        if workers.index == 0:
            probe.unlink()
        if blind:
            raise CheckpointError(
                f"The workers need one shared folder, but worker {', '.join(blind)} does not see what the chief "
                f"writes to {folder.path}. Put it on a shared file system."
            )


def _call_settings(request: Request) -> dict[str, Any]:
    names = ("batch_size", "shuffle", "steps", "val_steps", "val_every")
    return {name: as_setting(getattr(request, name)) for name in names}


def _versions() -> dict[str, str]:
    return {
        "tftrain": tftrain.__version__,
        "tensorflow": tf.__version__,
        "keras": compat.KERAS_VERSION,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
