"""The lock that gives a folder one writer, on file systems that have locks and on those that have none."""

import os
import sys
import tempfile
from pathlib import Path

import filelock

from tftrain.errors import CheckpointError, warn
from tftrain.storage import atomic

_NO_LOCKS = "has no locks, so a second process is not refused. The earlier one stops at its next save"
_NO_SYNC = "cannot sync files, so a power cut may lose the newest state. A killed process loses nothing"


class Lock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / "state" / "lock"
        self._lock: filelock.BaseFileLock | None = None
        self._told: set[str] = set()
        self.is_held = False

    def acquire(self) -> None:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            if _NO_LOCKS in (limits := self._limits()):
                self._file.touch()
            else:
                self._lock = filelock.FileLock(self._file, timeout=0, thread_local=False)
                self._lock.acquire()
        except filelock.Timeout:
            raise CheckpointError(
                f"Another process is training in {self._folder}. Stop it, or use another folder."
            ) from None
        except OSError as error:
            raise CheckpointError(f"Cannot write to the folder {self._folder}: {error}.") from error
        self.is_held = True
        for limit in sorted(limits - self._told):
            self._told.add(limit)
            warn(f"The file system of {self._folder} {limit}.")

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
        self._lock, self.is_held = None, False

    def is_gone(self) -> bool:
        return self.is_held and not self._file.exists()

    def _limits(self) -> set[str]:
        """Without `flock`, filelock would use a marker file, which outlives a killed job."""
        with tempfile.TemporaryFile(dir=self._file.parent, prefix=atomic.TEMPORARY_PREFIX) as probe:
            works = {_NO_SYNC: atomic.is_supported(lambda: os.fsync(probe.fileno()))}
            if sys.platform != "win32":
                import fcntl

                works[_NO_LOCKS] = atomic.is_supported(lambda: fcntl.flock(probe.fileno(), fcntl.LOCK_EX))
        return {limit for limit, is_met in works.items() if not is_met}
