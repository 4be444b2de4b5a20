"""TensorBoard event files that can be cut back to a saved state, so that a resumed run is one curve."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from tftrain.compat.types import Graph
from tftrain.storage import atomic

Event, Summary = tf.compat.v1.Event, tf.compat.v1.Summary


def require_package(option: str) -> None:
    if importlib.util.find_spec("tensorboard") is None:
        raise ImportError(f'{option} needs TensorBoard: install it, or tftrain with the "tensorboard" extra.')


class EventFiles:
    """One numbered file for each stretch of training, in a folder for each of TensorBoard's runs."""

    def __init__(self, folder: Path, sizes: Mapping[str, int] | None = None) -> None:
        """What was logged beyond `sizes`, from `get_state`, is cut off: the run will log it again."""
        self._folder = folder
        self._writers: dict[str, Any] = {}
        if sizes is not None:
            for name, path in self._files().items():
                if name in sizes:
                    os.truncate(path, min(sizes[name], path.stat().st_size))
                else:
                    path.unlink()

    def scalars(self, run: str, step: int, values: Mapping[str, float], prefix: str) -> None:
        entries = [Summary.Value(tag=prefix + name, simple_value=value) for name, value in values.items()]
        self._write(run, step=step, summary=Summary(value=entries))

    def image(self, run: str, step: int, tag: str, png: bytes, size: tuple[int, int]) -> None:
        image = Summary.Image(width=size[0], height=size[1], colorspace=4, encoded_image_string=png)
        self._write(run, step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)]))

    def graph(self, graph: Graph) -> None:
        self._write("train", graph_def=graph.as_graph_def().SerializeToString())

    def get_state(self) -> dict[str, int]:
        self.flush()
        return {name: path.stat().st_size for name, path in self._files().items()}

    def flush(self) -> None:
        for run, writer in list(self._writers.items()):
            with self._writing(run):
                writer.flush()

    def close(self) -> None:
        for run in list(self._writers):
            with self._writing(run):
                self._writers.pop(run).close()

    def _files(self) -> dict[str, Path]:
        return {path.relative_to(self._folder).as_posix(): path for path in self._folder.glob("*/*.tftrain")}

    @contextlib.contextmanager
    def _writing(self, run: str) -> Iterator[None]:
        """After a failure, the next event begins a new file."""
        with atomic.side_file(self._folder / run):
            try:
                yield
            except tf.errors.OpError as error:
                self._writers.pop(run, None)
                raise OSError(error.message) from None

    def _write(self, run: str, **content: Any) -> None:
        with self._writing(run):
            if run not in self._writers:
                folder = self._folder / run
                folder.mkdir(parents=True, exist_ok=True)
                number = len(list(folder.glob("*.tftrain")))
                self._writers[run] = tf.io.TFRecordWriter(str(folder / f"events.out.tfevents.{number:010d}.tftrain"))
                self._writers[run].write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            self._writers[run].write(Event(wall_time=time.time(), **content).SerializeToString())
