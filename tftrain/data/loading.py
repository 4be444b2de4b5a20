"""Loads the items of indexable data, in the threads or processes that a `PyDataset` asks for."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from tftrain.data.seeds import Seeds

_data_of_this_process: list[Any] = []


@contextlib.contextmanager
def items(data: Any, positions: Iterator[int], seeds: Seeds, keys: tuple[Any, ...]) -> Iterator[Iterator[Any]]:
    """`data[position]` in order, each loaded under its own seeds. On exit nothing reads `data` any more."""
    workers = _option(data, "workers", 1)
    window = max(workers, _option(data, "max_queue_size", 10))
    if workers <= 1:
        yield (_load(data, position, seeds, keys) for position in positions)
        return
    if uses_threads(data):
        pool: Any = ThreadPoolExecutor(workers, "tftrain-loader")
        seeds.set_globals(*keys)
        ordered = _in_order(lambda position: pool.submit(data.__getitem__, position), positions, window)
    else:
        pool = ProcessPoolExecutor(workers, initializer=_start_process, initargs=(data,))
        ordered = _in_order(lambda position: pool.submit(_load, None, position, seeds, keys), positions, window)
    try:
        yield ordered
    finally:
        pool.shutdown(cancel_futures=True)


def uses_threads(data: Any) -> bool:
    return _option(data, "workers", 1) > 1 and not _option(data, "use_multiprocessing", False)


def _option(data: Any, name: str, default: int) -> int:
    return int(getattr(data, name, None) or default)


def _load(data: Any, position: int, seeds: Seeds, keys: tuple[Any, ...]) -> Any:
    seeds.set_globals(*keys, position)
    return (_data_of_this_process[0] if data is None else data)[position]


def _in_order(submit: Callable[[int], Future[Any]], positions: Iterator[int], window: int) -> Iterator[Any]:
    waiting: collections.deque[Future[Any]] = collections.deque()
    for position in positions:
        waiting.append(submit(position))
        if len(waiting) >= window:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def _start_process(data: Any) -> None:
    _data_of_this_process[:] = [data]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the trainer handles it.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
