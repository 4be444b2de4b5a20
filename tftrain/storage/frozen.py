"""`Saving(frozen_once=True)`: arrays that are written once, and that states and weights files then refer to."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tftrain.storage import atomic, state_file
from tftrain.storage.state_file import Reference, raw_bytes
from tftrain.support.urls import FROZEN

SMALLEST = 1024  # Bytes. A reference to less would save nothing.


class FrozenArrays:
    """An array is referred to only while its bytes equal those in the file, so no change can be missed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, list[np.ndarray]] = {}
        self._places: dict[object, list[Reference]] = {}
        for path in sorted(folder.glob(FROZEN)):
            try:
                self._note(path.name, state_file.read(path)["arrays"])
            except state_file.Damaged:
                path.unlink()  # So that it is written again.

    def add(self, arrays: Sequence[np.ndarray]) -> None:
        """Those that no file holds yet get one."""
        if new := [a for a in arrays if a.nbytes >= SMALLEST and a.dtype != object and self.find(a) is None]:
            digest = hashlib.sha1(repr([(a.shape, a.dtype.name) for a in new]).encode(), usedforsecurity=False)
            for array in new:
                digest.update(raw_bytes(array).data)
            self._note(FROZEN.replace("*", digest.hexdigest()[:16]), new)

    def find(self, array: np.ndarray) -> Reference | None:
        for name, number in self._places.get(_key(array), ()) if array.dtype != object else ():
            held = self._files[name][number]
            if held.ctypes.data == array.ctypes.data or np.array_equal(raw_bytes(held), raw_bytes(array)):
                self._files[name][number] = array  # On a CPU it is the variable's own memory.
                return name, number
        return None

    def unwritten(self) -> dict[Path, atomic.Content]:
        missing = [name for name in self._files if not (self._folder / name).exists()]
        return {self._folder / name: state_file.encode({"arrays": self._files[name]}) for name in missing}

    def _note(self, name: str, arrays: list[np.ndarray]) -> None:
        self._files[name] = arrays
        for number, array in enumerate(arrays):
            self._places.setdefault(_key(array), []).append((name, number))


def _key(array: np.ndarray) -> object:
    return array.shape, array.dtype.name, array.flat[:16].tobytes()
