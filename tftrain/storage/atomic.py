"""Writes that leave either the old file or the whole new one."""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from tftrain.errors import CheckpointError

TEMPORARY_PREFIX = ".tftrain-tmp-"
Content = str | bytes | Path | Callable[[Path], None]  # A path is copied, and a function is given one to write.


@contextlib.contextmanager
def draft(path: Path, suffix: str = "") -> Iterator[Path]:
    """A temporary path beside `path`. Any failure to write it is a `CheckpointError`."""
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex[:12]}{suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the disk is full. Free some space and run again" if full else str(error)
        raise CheckpointError(f"Cannot write {path}: {cause}. Earlier files are unharmed.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def write(path: Path, content: Content) -> None:
    with draft(path) as temporary:
        if isinstance(content, Path):
            shutil.copyfile(content, temporary)
        elif callable(content):
            content(temporary)
        else:
            temporary.write_bytes(content.encode() if isinstance(content, str) else content)
        with open(temporary, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
        _sync_folder(path.parent)


def remove_leftovers(folder: Path) -> None:
    """Of a writer that was killed."""
    for leftover in folder.glob(f"{TEMPORARY_PREFIX}*"):
        leftover.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
