"""`BatchViewer`: pictures of inputs, targets and predictions for a fixed few samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat import keras
from tftrain.engine.stash import Stash
from tftrain.reporting.display import Output, notebook_shell
from tftrain.reporting.tensorboard import EventFiles
from tftrain.storage import atomic
from tftrain.support import arguments, plots
from tftrain.support.types import StrPath

MAX_SAMPLES = 32


class BatchViewer(keras.callbacks.Callback):
    """A Keras callback that draws a few inputs with their targets and the model's predictions.

    Pictures go to a folder, to a notebook, and to TensorBoard if the trainer has `tensorboard=True`.

    Args:
        x: The inputs.
        y: Their class ids, one-hot rows or masks.
        samples: How many of them to draw, up to 32.
        every: The epochs between two pictures.
        class_names: The names to show for class ids.
        folder: By default it is `samples/` in the run's folder.

    Attributes:
        figure: The latest picture.

    Example:
        viewer = tftrain.BatchViewer(*val, samples=4, class_names=["cat", "dog", "bird"])
        trainer = tftrain.Trainer(model, loss, "adam", callbacks=[viewer], run_dir="runs/seen")
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        *,
        samples: int = 8,
        every: int = 1,
        class_names: Sequence[str] | None = None,
        folder: StrPath | None = None,
    ) -> None:
        super().__init__()
        if not plots.available():
            raise ImportError(f"BatchViewer cannot draw, because {plots.MISSING}.")
        if arguments.count("samples", samples) > MAX_SAMPLES:
            raise ValueError(f"samples must be at most {MAX_SAMPLES}; got {samples}.")
        self._x = tf.nest.map_structure(lambda part: np.array(part[: int(samples)]), x)
        self._y, self._shown = np.array(y[: int(samples)]), tf.nest.flatten(self._x)[0]
        if len(self._y) != len(self._shown) or not len(self._y):
            raise ValueError(f"x and y must hold the same samples; they have {len(self._shown)} and {len(self._y)}.")
        if self._y.ndim > 2 and self._shown.shape[1:3] != self._y.shape[1:3] and self._shown.ndim < 3:
            raise ValueError(f"y looks like masks of shape {self._y.shape}, but x of {self._shown.shape} is no image.")
        self._every, self._class_names = arguments.count("every", every), class_names
        self._chosen_folder = self._folder = None if folder is None else arguments.path("folder", folder)
        self._events: EventFiles | None = None
        self._output = Output()
        self.figure: Any = None

    def on_train_begin(self, logs: Mapping[str, Any] | None = None) -> None:
        if self._folder is None and notebook_shell() is None:
            raise ValueError("BatchViewer has nowhere to show its pictures. Pass folder=, or give the run a folder.")

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        if (epoch + 1) % self._every:
            return
        with Stash(compat.random_states(self.model)):  # Some layers draw random numbers in inference too.
            prediction = np.asarray(tf.nest.flatten(self.model(self._x, training=False))[0], np.float32)
        self.figure = self._masks(prediction) if prediction.ndim > 2 else self._classes(prediction)
        self.figure.suptitle(f"epoch {epoch + 1}")
        picture = plots.png(self.figure)
        if self._folder is not None:
            with atomic.side_file(self._folder):
                atomic.write(self._folder / f"epoch{epoch + 1:03d}.png", picture)
        if self._events is not None:
            self._events.image("validation", epoch + 1, "samples", picture, self.figure.canvas.get_width_height())
        if notebook_shell() is not None:
            self._output.show_picture(picture, "samples")

    def _classes(self, prediction: np.ndarray) -> Any:
        prediction = prediction.reshape(len(prediction), -1)
        predicted, targets = _class_ids(prediction), _target_ids(self._y, prediction).reshape(-1)
        columns = min(len(targets), 8)
        rows = -(-len(targets) // columns)
        figure = plots.new_figure(max(1.4 * columns, 3), 1.8 * rows + 0.3)
        for index, (target, guess) in enumerate(zip(targets, predicted, strict=False)):
            axes = figure.add_subplot(rows, columns, index + 1)
            _show_input(axes, self._shown[index])
            title = f"true: {self._name(target)}\npredicted: {self._name(guess)}"
            axes.set_title(title, fontsize=8, color="darkgreen" if target == guess else "firebrick")
        return figure

    def _masks(self, prediction: np.ndarray) -> Any:
        if prediction.ndim == 3:
            prediction = prediction[..., None]
        predicted, targets = _class_ids(prediction), _target_ids(self._y, prediction)
        figure = plots.new_figure(1.4 * len(targets) + 0.4, 4.6)
        grid = figure.subplots(3, len(targets), squeeze=False)
        for index, (image, target, guess) in enumerate(zip(self._shown, targets, predicted, strict=True)):
            if target.ndim == 3:
                depth = int(np.argmax((target > 0).sum(axis=(1, 2)))) if target.any() else len(target) // 2
                image, target, guess = image[depth * len(image) // len(target)], target[depth], guess[depth]
                grid[0, index].set_title(f"slice {depth}", fontsize=8)
            _show_input(grid[0, index], image)
            for axes, mask in zip(grid[1:, index], (target, guess), strict=True):
                axes.imshow(mask, vmin=0, vmax=max(prediction.shape[-1] - 1, 1), interpolation="nearest")
                axes.set(xticks=[], yticks=[])
        for axes, label in zip(grid[:, 0], ("input", "target", "prediction"), strict=True):
            axes.set_ylabel(label)
        return figure

    def _name(self, class_id: int) -> str:
        names = self._class_names
        return plots.plain(names[class_id] if names is not None and 0 <= class_id < len(names) else str(class_id))


def attach(viewer: BatchViewer, run_dir: Path | None, events: EventFiles | None) -> None:
    """Tell it where its run writes."""
    viewer._folder, viewer._events = viewer._chosen_folder or (run_dir and run_dir / "samples"), events  # noqa: SLF001


def _class_ids(scores: np.ndarray) -> np.ndarray:
    if scores.shape[-1] > 1:
        return scores.argmax(axis=-1)
    are_probabilities = scores.min() >= 0 and scores.max() <= 1
    return (scores[..., 0] > (0.5 if are_probabilities else 0)).astype(int)


def _target_ids(y: np.ndarray, prediction: np.ndarray) -> np.ndarray:
    if y.ndim == prediction.ndim:
        y = y.argmax(axis=-1) if y.shape[-1] > 1 else y[..., 0]
    return np.rint(y.astype(float)).astype(int)


def _show_input(axes: Any, sample: np.ndarray) -> None:
    axes.set(xticks=[], yticks=[])
    if sample.dtype.kind not in "biuf":
        axes.text(0, 0.5, plots.plain(str(sample)[:40]), fontsize=6, wrap=True)
        return
    sample = sample.astype(np.float32)
    while sample.ndim > 3:
        sample = sample[len(sample) // 2]
    if sample.ndim < 2:
        axes.plot(np.ravel(sample), linewidth=1)
    elif sample.ndim == 3 and sample.shape[-1] == 3:
        axes.imshow((sample - sample.min()) / (np.ptp(sample) or 1))
    else:
        axes.imshow(sample if sample.ndim == 2 else sample[..., 0], cmap="gray")
