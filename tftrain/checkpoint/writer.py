"""Writes and deletes files in the background, in the order given, and tells which are safe."""

import contextlib
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tftrain.storage import atomic


class Put(NamedTuple):
    path: Path
    content: atomic.Content


class Delete(NamedTuple):
    path: Path


class Writer:
    """Has one list of records at a time, so that one copy of the weights is held at most. A failure drops the rest
    of its list, so nothing is deleted in favour of a file that was not written. It surfaces at the next use."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._unsafe: set[Path] = set()

    def start(self, records: Sequence[Put | Delete]) -> None:
        self.wait()
        self._unsafe |= {record.path for record in records if isinstance(record, Put)}
        self._thread = threading.Thread(target=self._write, args=(list(records),), name="tftrain-writer")
        self._thread.start()

    def has_lost(self, path: Path) -> bool:
        """Whether the latest `Put` of `path` has failed, as opposed to being safe or on its way."""
        return not (self._thread and self._thread.is_alive()) and path in self._unsafe

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.raise_failure()

    def raise_failure(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def _write(self, records: list[Put | Delete]) -> None:
        try:
            while records:
                if isinstance(record := records.pop(0), Put):
                    atomic.write(record.path, record.content)
                    self._unsafe.discard(record.path)
                else:
                    with contextlib.suppress(OSError):  # Windows refuses while a reader has the file open.
                        record.path.unlink()
        except BaseException as error:
            self._error = error
