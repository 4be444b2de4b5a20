"""Every kind of data as one thing: a source that yields an epoch's batches from any position."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.data import batches, loading, pipelines
from tftrain.data.batches import Batch, BatchFormat
from tftrain.data.seeds import Seeds, borrowed_globals, derive
from tftrain.data.workers import Workers
from tftrain.errors import DataError
from tftrain.support.arguments import describe
from tftrain.support.notes import notes


@dataclass(frozen=True)
class Reading:
    """How to read one pass over some data."""

    role: str  # The argument's name, for errors; it also keeps the random streams apart.
    steps_name: str
    format: BatchFormat
    seeds: Seeds
    workers: Workers
    epoch: int = 0
    batch_size: int = 32
    shuffle: bool = False
    steps: int | None = None
    read_ahead: bool = True


class Source:
    """Any re-iterable data: it restarts for each pass, and is replayed to reach a position."""

    replays = True
    endless = False

    def __init__(self, data: Any, reading: Reading) -> None:
        self.data, self.reading, self.in_background = data, reading, reading.read_ahead
        self._unfinished: Iterator[Any] = iter(())

    def size(self) -> int | None:
        """The number of batches, where it is known."""
        try:
            return len(self.data)
        except TypeError:
            return None

    def length(self) -> int | None:
        """The number of batches in a pass, where it is known."""
        size, reading = self.size(), self.reading
        if size == 0:
            raise DataError(f"{reading.role} has no batches. Is it smaller than one batch?")
        if reading.steps is not None and size is not None and size < reading.steps:
            raise self.too_short(size)
        return size if reading.steps is None else reading.steps

    def read(self, start: int) -> Iterator[Batch]:
        """The pass's batches from `start` on; those before it too, where the source `replays`."""
        for batch in self.whole_batches():
            yield self.reading.workers.share(batch)

    def whole_batches(self) -> Iterator[Batch]:
        """From the beginning, with the rows of all workers."""
        self._seed("pass")
        self._unfinished = iter(self._items())
        return map(self.reading.format, self._unfinished)

    def sample(self) -> Batch:
        """A batch to build a model from."""
        with borrowed_globals():
            self._seed("sample")
            for item in self._items():
                return self.reading.format(item)
        raise self.too_short(0)

    def begin(self) -> int:
        """Called before a pass is read. Returns how many batches `read` gives before the pass's first."""
        return 0

    def finish(self, complete: bool) -> None:
        """Called when a pass is over and nothing is reading."""
        if complete and self.size() is not None and self.size() == self.length():
            next(self._unfinished, None)  # The code after a loader's last `yield` may reshuffle it.
        self._unfinished = iter(())

    def reshuffles(self) -> bool:
        """Whether each pass is known to come in a new order."""
        return "Random" in type(getattr(self.data, "sampler", None)).__name__

    @property
    def passes(self) -> int:
        """How often data that changes from pass to pass has been read in this process."""
        return notes(self.data, keep=False).passes

    def catch_up(self, passes: int) -> None:
        """Bring fresh data to where it stood after `passes` passes."""

    def why_inexact(self) -> str | None:
        """Why a resumed run will see other batches than an uninterrupted one, and the remedy."""
        return None

    def too_short(self, got: int) -> DataError:
        role, steps = self.reading.role, self.reading.steps
        if got == 0:
            return DataError(f"{role} gave no batch at all.")
        return DataError(
            f"{role} has {got} batches, fewer than {self.reading.steps_name}={steps}. "
            f"Lower {self.reading.steps_name}, or pass None to use all the batches."
        )

    def _items(self) -> Iterable[Any]:
        return self.data

    def _seed(self, *keys: Any) -> None:
        self.reading.seeds.set_globals(self.reading.role, self.reading.epoch, *keys)


class IteratorSource(Source):
    """A generator or another iterator: it goes on where it was."""

    def __init__(self, data: Any, reading: Reading) -> None:
        super().__init__(data, reading)
        self.endless = isinstance(data, (itertools.cycle, itertools.count))
        self._peeked: list[Any] = []

    def size(self) -> None:
        return None

    def sample(self) -> Batch:
        batch = super().sample()
        self._peeked = [self._latest]
        return batch

    def why_inexact(self) -> str | None:
        if self.reading.epoch == 0:
            return None
        return (
            "it is an iterator, and only the current epoch of it is replayed. Pass a function "
            "`epoch -> iterator` that starts each epoch anew"
        )

    def too_short(self, got: int) -> DataError:
        steps = self.reading.steps
        needed = "" if steps is None else f", where {self.reading.steps_name}={steps} are needed"
        return DataError(
            f"{self.reading.role} is an iterator and ran out after {got} batches{needed}. An iterator "
            "cannot restart: pass a list, a tf.data.Dataset, or a function `epoch -> iterator`."
        )

    def _items(self) -> Iterator[Any]:
        peeked, self._peeked = self._peeked, []
        # The chain also keeps the end of a pass from closing the user's generator.
        for item in itertools.chain(peeked, self.data):
            self._latest = item
            yield item


class DatasetSource(Source):
    def __init__(self, data: Any, reading: Reading) -> None:
        super().__init__(data, reading)
        self._cardinality = int(data.cardinality())
        self.endless = self._cardinality == tf.data.INFINITE_CARDINALITY

    def size(self) -> int | None:
        return self._cardinality if self._cardinality >= 0 else None

    def catch_up(self, passes: int) -> None:
        for _ in range(self.passes, passes):
            self._items()  # Each new iterator moves a shuffle on to its next order.

    def reshuffles(self) -> bool:
        return any("Shuffle" in kind for kind, _, _ in compat.dataset_stages(self.data))

    def why_inexact(self) -> str | None:
        return pipelines.why_inexact(self.data)

    def _items(self) -> Iterator[Any]:
        known = notes(self.data)
        known.passes += 1
        if known.on_demand is None:
            known.on_demand = pipelines.on_demand(self.data)
        return iter(known.on_demand)


class IndexedSource(Source):
    """A `PyDataset`, a `Sequence` or a list of batches."""

    replays = False

    def __init__(self, data: Any, reading: Reading) -> None:
        super().__init__(data, reading)
        self.endless = self.size() is None
        self.in_background &= reading.workers.count == 1  # Workers exchange batches on the main thread.
        self.offset = 0  # In endless data, of the pass's first batch.

    def size(self) -> int | None:
        return self.data.num_batches if hasattr(self.data, "num_batches") else len(self.data)

    def read(self, start: int) -> Iterator[Batch]:
        reading, workers, stop = self.reading, self.reading.workers, self.length()
        positions = itertools.islice(itertools.count(self.offset), start + workers.index, stop, workers.count)
        with loading.items(self.data, positions, reading.seeds, (reading.role, reading.epoch)) as items:
            for parts in workers.exchange(map(reading.format.parts, items)):
                yield workers.share(reading.format.from_parts(parts))

    def begin(self) -> int:
        if hasattr(self.data, "on_epoch_end") and not notes(self.data).pass_begun:
            notes(self.data).pass_begun = True
            self._hook("on_epoch_begin")
        return 0

    def reshuffles(self) -> bool:
        return not compat.is_stock(getattr(self.data, "on_epoch_end", compat.keras.Model))

    def finish(self, complete: bool) -> None:
        if complete and hasattr(self.data, "on_epoch_end"):
            self._hook("on_epoch_end")
            notes(self.data).pass_begun = False
            notes(self.data).passes += 1

    def catch_up(self, passes: int) -> None:
        for _ in range(self.passes, passes):
            self.begin()
            self.finish(complete=True)

    def why_inexact(self) -> str | None:
        if loading.uses_threads(self.data):
            return (
                "its worker threads share the global random generators. That matters only if __getitem__ "
                "draws from them; if so, pass use_multiprocessing=True or workers=1"
            )
        return None

    def _items(self) -> Iterable[Any]:
        return [self.data[0]]

    def _hook(self, name: str) -> None:
        with borrowed_globals():
            self.reading.seeds.set_globals(self.reading.role, name, self.passes)
            getattr(self.data, name, lambda: None)()


class ArraySource(Source):
    """Arrays in memory or on disk. Only one batch of them is copied at a time."""

    replays = False

    def __init__(self, data: Any, reading: Reading) -> None:
        super().__init__(data, reading)
        self._arrays: list[Any] = []
        self._layout = batches.flatten(data, self._arrays, lambda value: _sliceable(value, reading.role))
        lengths = [int(array.shape[0]) for array in self._arrays]
        if len(set(lengths)) != 1:
            raise DataError(f"The arrays of {reading.role} must have one length; their lengths are {lengths}.")
        self._samples = lengths[0]

    def size(self) -> int:
        return -(-self._samples // self.reading.batch_size)

    def reshuffles(self) -> bool:
        return self.reading.shuffle

    def read(self, start: int) -> Iterator[Batch]:
        reading, size = self.reading, self.reading.batch_size
        generator = np.random.RandomState(derive(reading.seeds.numpy, reading.role, reading.epoch))
        order = generator.permutation(self._samples) if reading.shuffle else None
        for position in range(start, self.length() or 0):
            first = position * size
            samples = min(size, self._samples - first)
            own = reading.workers.rows(samples)
            rows = slice(first + own.start, first + own.stop)
            if reading.format.transforms:
                self._seed(position, own.start)
            item = self._rows(rows if order is None else order[rows])
            yield reading.format(item, samples if reading.workers.count > 1 else None)

    def _items(self) -> Iterable[Any]:
        return [self._rows(slice(0, self.reading.batch_size))]

    def _rows(self, rows: Any) -> Any:
        return batches.rebuild(self._layout, iter([_index(array, rows) for array in self._arrays]))


def _sliceable(value: Any, role: str) -> Any:
    if hasattr(value, "tocsr"):
        return value.tocsr()
    # An array on disk, such as HDF5's or Zarr's, stays there.
    on_disk = hasattr(value, "chunks") and hasattr(value, "shape")
    array = value if on_disk else batches.as_leaf(value)
    if isinstance(array, tf.SparseTensor) or len(array.shape) == 0:
        raise DataError(f"{role} holds {describe(value)}, which cannot be cut into batches. Pass arrays.")
    return array


def _index(array: Any, rows: Any) -> Any:
    if isinstance(rows, slice) or type(array) is np.ndarray or hasattr(array, "tocsr"):
        return array[rows]
    if isinstance(array, tf.RaggedTensor):
        return tf.gather(array, rows)
    ascending = np.argsort(rows)  # HDF5 takes rows only in order.
    return np.asarray(array[rows[ascending]])[np.argsort(ascending)]


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, tf.data.Dataset)


def is_function(data: Any) -> bool:
    return callable(data) and not isinstance(data, (type, Iterable, compat.keras.layers.Layer))


def open_source(data: Any, reading: Reading) -> Source:
    """The source for one pass over `data`."""
    if is_function(data):
        data = _call(data, reading)
    if isinstance(data, list) and reading.format.needs_targets and 2 <= len(data) <= 3:
        data = tuple(data) if _is_array(data[-1]) else data  # [x, y] for (x, y).
    if isinstance(data, (tuple, Mapping)) or _is_array(data):
        return ArraySource(data, reading)
    if isinstance(data, tf.data.Dataset):
        return DatasetSource(data, reading)
    if isinstance(data, Iterator):
        return IteratorSource(data, reading)
    if not isinstance(data, (str, bytes, type)):
        indexable = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if isinstance(data, (list, compat.keras.utils.Sequence)) or (indexable and not hasattr(data, "__iter__")):
            return IndexedSource(data, reading)
        if isinstance(data, Iterable):
            return Source(data, reading)
    raise DataError(
        f"{reading.role} must be a tuple of arrays (x, y), a tf.data.Dataset, a PyDataset, an iterable of "
        f"batches, or a function `epoch -> one of those`; got {describe(data)}."
    )


def makes_new_data(data: Any, source: Source) -> bool:
    """Whether `data` is a function that builds its data anew for each pass."""
    return is_function(data) and _call(data, source.reading) is not source.data


def is_same(data: Any, other: Any) -> bool:
    """Whether two arguments hold the same data, as two `(x, y)` tuples may."""
    if isinstance(data, (tuple, Mapping)):
        ours, theirs = tf.nest.flatten(data), tf.nest.flatten(other)
        return len(ours) == len(theirs) and all(a is b for a, b in zip(ours, theirs, strict=True))
    return data is other or (inspect.ismethod(data) and data == other)


def _call(function: Callable[..., Any], reading: Reading) -> Any:
    try:
        inspect.signature(function).bind(0)
        takes = [reading.epoch]
    except TypeError:
        takes = []
    keys = reading.role, reading.epoch, "function"
    with borrowed_globals(), compat.tf_seed(derive(reading.seeds.numpy, *keys)):
        reading.seeds.set_globals(*keys)
        return function(*takes)
