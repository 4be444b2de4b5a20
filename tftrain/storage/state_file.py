"""The state file: a JSON header, raw arrays and a checksum. docs/files.md describes it."""

import json
import math
import struct
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tftrain.errors import CheckpointError
from tftrain.storage import migration
from tftrain.support import trees
from tftrain.support.types import State

SUFFIX = ".state"
VERSION = 2
_MAGIC = b"TFTRAIN\n"
_PREFIX = struct.Struct("<8sIQ")  # Magic, version, length of the header.
_CHECKSUM = struct.Struct("<I")


class Saved(NamedTuple):
    path: Path
    state: State


class Damaged(CheckpointError):
    """The file is missing, cut short or altered, so an older state may stand in."""


def encode(state: State) -> Callable[[Path], None]:
    """Encode all but the arrays now, and return a function that writes the file, which another thread may call."""
    arrays: list[np.ndarray] = []
    content = trees.pack(state, arrays)
    listed = [[a.dtype.name if a.dtype.kind == "V" else a.dtype.str, a.shape] for a in arrays]
    header = json.dumps({"arrays": listed, "content": content}).encode()

    def write(path: Path) -> None:
        checksum = 0
        raw = (np.ascontiguousarray(array).reshape(-1).view(np.uint8).data for array in arrays)
        with open(path, "wb") as file:
            pieces: list[Any] = [_PREFIX.pack(_MAGIC, VERSION, len(header)), header, *raw]
            for piece in pieces:
                checksum = zlib.crc32(piece, checksum)
                file.write(piece)
            file.write(_CHECKSUM.pack(checksum))

    return write


def read(path: Path) -> State:
    """The arrays are views of the file's bytes, so no header can make this allocate more than its size."""
    try:
        data = memoryview(path.read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}.") from error
    if len(data) < _PREFIX.size + _CHECKSUM.size or data[: len(_MAGIC)] != _MAGIC:
        raise Damaged(f"{path} is not a state file, or is cut short")
    data, (checksum,) = data[: -_CHECKSUM.size], _CHECKSUM.unpack(data[-_CHECKSUM.size :])
    if zlib.crc32(data) != checksum:
        raise Damaged(f"{path} is cut short or altered: its checksum does not match")
    _, version, header_size = _PREFIX.unpack_from(data)
    if version > VERSION:
        raise CheckpointError(f"{path} has format {version}, and this tftrain reads up to {VERSION}. Upgrade it.")
    try:
        offset = _PREFIX.size + header_size
        header = json.loads(bytes(data[_PREFIX.size : offset]))
        arrays = []
        for dtype, shape in header["arrays"]:
            arrays.append(np.frombuffer(data, np.dtype(dtype), math.prod(shape), offset).reshape(shape))
            offset += arrays[-1].nbytes
        state = dict(trees.unpack(header["content"], arrays.__getitem__))
        return migration.from_format_1(state) if version == 1 else state
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise Damaged(f"{path} has a header that does not fit its content ({error})") from error
