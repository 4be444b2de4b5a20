"""Files and folders on an object store, through fsspec."""

import contextlib
import fnmatch
import posixpath
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tftrain.errors import CheckpointError
from tftrain.support import arguments

FROZEN = "frozen-*.arrays"  # What weights files and states may refer to. It lies in their run's folder.


class Url(str):
    def __truediv__(self, name: str) -> "Url":
        return Url(f"{self}/{name}")


Location = Path | Url


def location(name: str, value: object) -> Location:
    """An argument that may be a path or a URL."""
    if isinstance(value, str) and "://" in value:
        return Url(value.rstrip("/"))
    return arguments.path(name, value)


def connect(url: Url) -> tuple[Any, str]:
    """The file system, and the path within it."""
    try:
        import fsspec
    except ImportError as error:
        raise ImportError(f'{url} needs fsspec: install tftrain with the "cloud" extra.') from error
    with reaching(url):
        # Cached listings would hide what another machine has written.
        return fsspec.core.url_to_fs(str(url), use_listings_cache=False)


@contextlib.contextmanager
def reaching(url: Url) -> Iterator[None]:
    """Each store's client has errors of its own."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"Cannot use {url}: {type(error).__name__}: {error}") from error


def names_in(files: Any, folder: str, *patterns: str) -> list[str]:
    """Of the files directly within a folder, which need not exist."""
    try:
        listed = files.ls(folder, detail=True)
    except FileNotFoundError:
        return []
    names = (posixpath.basename(entry["name"]) for entry in listed if entry["type"] == "file")
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)]


@contextlib.contextmanager
def local(where: Location, *patterns: str) -> Iterator[Path]:
    """A path as it is, or a temporary copy of a URL's file. Of a folder, it copies the files that match."""
    if isinstance(where, Path):
        yield where
        return
    files, path = connect(where)
    with tempfile.TemporaryDirectory(prefix="tftrain-") as temporary:
        with reaching(where):
            is_file = files.isfile(path)
            folder, name = posixpath.split(path) if is_file else (path, "")
            names = [name] if is_file else names_in(files, folder, *patterns)
            if not names:
                raise CheckpointError(f"Cannot read {where}: there is no such file, and no run with one.")
            for wanted in names:
                files.get_file(f"{folder}/{wanted}", f"{temporary}/{wanted}")
            folder = folder.removesuffix("/state")
            for wanted in () if names[0].endswith(".csv") else names_in(files, folder, FROZEN):
                files.get_file(f"{folder}/{wanted}", f"{temporary}/{wanted}")
        try:
            yield Path(temporary, name)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(str(Path(temporary, name)), where)) from error
