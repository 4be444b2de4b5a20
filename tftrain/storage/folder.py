"""A run's folder: its lock, its states, and setting an earlier run aside."""

from __future__ import annotations

import json
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from tftrain import history
from tftrain.errors import CheckpointError, warn
from tftrain.storage import atomic, state_file

BEST, LAST = "best_epoch_weights", "last_epoch_weights"
CONFIG, LOG, TENSORBOARD = "config.json", "train.log", "tensorboard"
_STATE_NAME = re.compile(r"step(\d+)-epoch(\d+)\.state")
_SHARED_NAMES = (
    history.HISTORY_FILE,
    history.VALIDATIONS_FILE,
    *(stem + suffix for stem in (BEST, LAST) for suffix in (".h5", ".weights.h5")),
)

_holders: weakref.WeakValueDictionary[Path, RunFolder] = weakref.WeakValueDictionary()


class RunFolder:
    def __init__(self, path: Path, before_release: Callable[[], None] = lambda: None) -> None:
        self.path, self.states = path, path / "state"
        self._index = self.states / "index.json"
        self._lock: Any = None
        self._token = uuid.uuid4().hex  # In the index, it tells who wrote last.
        self._before_release = before_release

    def acquire(self) -> None:
        """Become the folder's one writer. Another run of this process gives way; another process does not."""
        if self._lock is not None and self.states.is_dir():
            return
        if (holder := _holders.get(self.path.resolve())) is not None:
            holder.release()
        try:
            self.states.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.states / "lock", timeout=0, thread_local=False)
            lock.acquire()
        except filelock.Timeout:
            raise CheckpointError(
                f"Another process is training in {self.path}. Stop it, or use another folder."
            ) from None
        except OSError as error:
            raise CheckpointError(f"Cannot write to the folder {self.path}: {error}.") from error
        self._lock, _holders[self.path.resolve()] = lock, self
        for folder in (self.path, self.states):
            atomic.remove_leftovers(folder)

    def release(self) -> None:
        try:
            self._before_release()
        finally:
            if self._lock is not None:
                self._lock.release()
                self._lock = None

    def was_taken_over(self) -> bool:
        """Whether another run has written here since we did."""
        return self._read_index().get("token", self._token) != self._token

    def state_names(self) -> list[str]:
        """Oldest first. The index adds those that should be here but are not."""
        names = {path.name for path in self.states.glob("*.state")} | set(self._read_index().get("states", ()))
        return sorted(filter(_STATE_NAME.fullmatch, names), key=_age)

    def has_files_of_a_run(self) -> bool:
        return bool(self.state_names()) or any((self.path / name).exists() for name in _SHARED_NAMES)

    def is_unsaved_start(self) -> bool:
        """Whether a run began here and was stopped before its first state."""
        return self._read_index().get("states") == []

    def newest_state(self) -> state_file.Saved | None:
        """The newest state that is whole. None if no run has saved one here."""
        faults = []
        for name in reversed(self.state_names()):
            try:
                state = state_file.read(self.states / name)
            except state_file.Damaged as damage:
                faults.append(str(damage))
                continue
            if faults:
                warn(f"{'; '.join(faults)}. Falling back to {name}.")
            return state_file.Saved(self.states / name, state)
        if not faults and (self.path / history.HISTORY_FILE).exists() and not self.is_unsaved_start():
            faults.append(f"{self.states} has no state, though there is a history")
        if faults:
            raise CheckpointError(
                f"No usable state in {self.path}: {'; '.join(faults)}. Nothing was changed. To start over, pass "
                "resume=False, or leave out tftrain.resume(); the files there are kept."
            )
        return None

    def state_path(self, step: int, epoch: int) -> Path:
        return self.states / f"step{step:09d}-epoch{epoch:03d}{state_file.SUFFIX}"

    def index_of(self, keep: int, new: Path | None = None) -> tuple[Path, str, list[Path]]:
        """The index's path, a text for it that lists the newest states, and the older states, which may then go."""
        present = {name for name in self.state_names() if (self.states / name).exists()}
        names = sorted(present | {new.name} if new else present, key=_age)
        text = json.dumps({"states": names[-keep:], "token": self._token})
        return self._index, text, [self.states / name for name in names[:-keep]]

    def shelve_newer_states(self, name: str) -> None:
        """After a fallback: the damaged states must not hide those that the run writes next."""
        for newer in self.state_names():
            if _age(newer) > _age(name) and (self.states / newer).exists():
                os.replace(self.states / newer, self.states / f"{newer}.damaged")

    def set_aside(self) -> Path:
        """Give the run in this folder a folder of its own. Its files named by loss also stay where they are."""
        stamp = time.strftime("%Y_%m_%d_%H_%M_%S")
        names = (f"earlier_run_{stamp}" + f"_{number}" * (number > 1) for number in range(1, 10_000))
        archive = next(self.path / name for name in names if not (self.path / name).exists())
        try:
            (archive / "state").mkdir(parents=True)
            # Link everything before removing anything, so that a kill leaves one whole copy.
            moved = [self.path / name for name in (*_SHARED_NAMES, CONFIG, LOG) if (self.path / name).is_file()]
            moved += [*self.states.glob("*.state"), *self.path.glob(f"{TENSORBOARD}/*/*.tftrain")]
            for file in (*moved, *self.path.glob("ep[0-9]*.h5"), *self.path.glob("ep[0-9]*.state")):
                _link_or_copy(file, archive / file.relative_to(self.path))
            atomic.write(self._index, json.dumps({"states": []}))
            for file in moved:
                file.unlink()
        except OSError as error:
            raise CheckpointError(f"Cannot set the earlier run in {self.path} aside: {error}.") from error
        return archive

    def _read_index(self) -> dict[str, Any]:
        try:
            index = json.loads(self._index.read_bytes())
            return {**index, "states": [str(name) for name in index["states"]]}
        except (OSError, ValueError, TypeError, KeyError):
            return {}


def _age(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _link_or_copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
