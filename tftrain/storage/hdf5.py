"""The Keras 2 layout of a weights file, which `model.load_weights` reads on Keras 2 and 3."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from tftrain import compat

TOP_LEVEL = "top_level_model_weights"
MODULES = "tftrain_module_weights"  # Keras 2 trains those of a model's own `tf.Module`s, but does not save them.
_LOOKUPS = "tftrain_lookups"
_FROZEN = "tftrain_frozen"
_ORDER = "tftrain_order"
_MAX_ATTRIBUTE_BYTES = 64_512


class Group(NamedTuple):
    """One layer's weights, in Keras's order: trainable first."""

    name: str
    weight_names: list[str]
    values: list[Any]
    order: list[int] | None  # Where each stands in `compat.stable_weights`; -1 for a metric's variable.


def write(raw: BinaryIO, groups: Sequence[Group], lookups: str | None) -> None:
    """A value that is a tuple refers to a file of frozen arrays."""
    references = {}
    # Through a Python file, so that a full disk is an OSError rather than a crash when HDF5 closes it.
    with h5py.File(raw, "w") as file:
        _write_names(file, "layer_names", [group.name for group in groups if group.name not in (TOP_LEVEL, MODULES)])
        # Without these two, Keras 2 takes the file for Keras 1's and converts the kernels.
        file.attrs["backend"] = "tensorflow"
        file.attrs["keras_version"] = compat.KERAS_VERSION
        write_lookups(file, lookups)
        for group in groups:
            stored = file.require_group(group.name)
            _write_names(stored, "weight_names", group.weight_names)
            stored.attrs[_ORDER] = np.array(group.order, np.int32)
            for name, value in zip(group.weight_names, group.values, strict=True):
                if isinstance(value, tuple):  # Keras's loader then fails, rather than load a part in silence.
                    references[f"{group.name}/{name}"] = value
                else:
                    stored.create_dataset(name, data=_storable(value))
        if references:
            file.create_dataset(_FROZEN, data=np.frombuffer(json.dumps(references).encode(), np.uint8))


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """Through a Python file, because HDF5 would take a lock, which some network drives refuse."""
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        yield file


def is_hdf5(path: Path) -> bool:
    with contextlib.suppress(OSError), opened(path):
        return True
    return False


def write_lookups(file: Any, lookups: str | None) -> None:
    """Keras's loaders pass over it."""
    if lookups is not None:
        file.create_dataset(_LOOKUPS, data=np.frombuffer(lookups.encode(), np.uint8))


def read_lookups(file: Any) -> Any:
    return json.loads(file[_LOOKUPS][()].tobytes()) if _LOOKUPS in file else None


def has_layout(file: Any) -> bool:
    return "model_weights" in file or "layer_names" in file.attrs or "layer_names0" in file.attrs


def read(file: Any, resolve: Callable[[str, int], np.ndarray]) -> list[Group]:
    """The groups that have weights. Their values are datasets, whose shapes can be checked before reading."""
    root = file.get("model_weights", file) if "layer_names" not in file.attrs else file
    references = json.loads(file[_FROZEN][()].tobytes()) if _FROZEN in file else {}
    groups = []
    for name in [*_read_names(root, "layer_names"), *(name for name in (TOP_LEVEL, MODULES) if name in root)]:
        stored = root[name]
        names = _read_names(stored, "weight_names")
        order = stored.attrs[_ORDER].tolist() if _ORDER in stored.attrs else None
        if names:
            found = [(references.get(f"{name}/{weight}"), weight) for weight in names]
            groups.append(
                Group(name, names, [resolve(*other) if other else stored[own] for other, own in found], order)
            )
    return groups


def refuse_links(group: Any, seen: set[Any] | None = None) -> None:
    """A weights file has no reason to point at other files."""
    seen = set() if seen is None else seen
    for name in group:
        if not isinstance(group.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"{name!r} is a link, and links are not followed")
        member = group[name]
        if isinstance(member, h5py.Dataset) and (member.is_virtual or member.external):
            raise ValueError(f"{name!r} is stored outside the file")
        if isinstance(member, h5py.Group) and member not in seen:
            seen.add(member)
            refuse_links(member, seen)


def _storable(value: np.ndarray) -> np.ndarray:
    if value.dtype.name == "bfloat16":
        return value.astype(np.float32)
    return value.astype(h5py.string_dtype()) if value.dtype == object else value


def _write_names(group: Any, attribute: str, names: list[str]) -> None:
    encoded = np.array([name.encode() for name in names], dtype=bytes)
    if encoded.nbytes <= _MAX_ATTRIBUTE_BYTES:
        group.attrs[attribute] = encoded
        return
    step = max(1, _MAX_ATTRIBUTE_BYTES // encoded.itemsize)
    for number, start in enumerate(range(0, len(encoded), step)):
        group.attrs[f"{attribute}{number}"] = encoded[start : start + step]


def _read_names(group: Any, attribute: str) -> list[str]:
    names = list(group.attrs.get(attribute, ()))
    number = 0
    while f"{attribute}{number}" in group.attrs:
        names += list(group.attrs[f"{attribute}{number}"])
        number += 1
    return [name.decode() if isinstance(name, bytes) else str(name) for name in names]
