"""`Trainer`: the public face of the loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from tftrain import compat, config
from tftrain.checkpoint import state
from tftrain.compat import keras
from tftrain.compat.types import Callback, Data, Layer, Losses, LossWeights, MetricSpecs, Model, Optimizer, Tensor
from tftrain.engine.learner import Learner
from tftrain.engine.steps import Steps, current
from tftrain.errors import CheckpointError
from tftrain.history import History
from tftrain.loop import epochs as loop
from tftrain.loop import evaluation, phase
from tftrain.loop.open_run import OpenRun, Status
from tftrain.run.options import Options
from tftrain.run.request import Request, Start
from tftrain.storage import state_file, weights
from tftrain.storage.folder import BEST, LAST
from tftrain.storage.saving import Saving
from tftrain.support import arguments
from tftrain.support.types import RateFunction, StrPath


class Trainer(Steps):
    """Trains a Keras model. docs/reference.md describes each option.

    Subclasses may override `compute_loss`, `train_step` and `val_step`.
    """

    def __init__(
        self,
        model: Model,
        loss: Losses,
        optimizer: Optimizer | str | None = None,
        *,
        metrics: MetricSpecs = (),
        weighted_metrics: MetricSpecs = (),
        loss_weights: LossWeights = None,
        schedule: RateFunction | None = None,
        callbacks: Callback | Sequence[Callback] = (),
        run_dir: StrPath | None = None,
        saving: Saving = Saving(),  # noqa: B008  (It is frozen.)
        seed: int | None = None,
        unpack: Callable[[Any], Any] | None = None,
        regularize: bool = True,
        accumulate: int = 1,
        freeze: Mapping[Layer | str, int] | None = None,
        on_nan: Literal["raise", "skip"] = "raise",
        jit: bool | Literal["auto", "eager"] = "auto",
        verbose: int | Literal["auto"] = "auto",
        log_every: int = 100,
        tensorboard: bool = False,
        profile: tuple[int, int] | None = None,
        read_ahead: bool = True,
    ) -> None:
        options = Options(
            metrics=metrics,
            weighted_metrics=weighted_metrics,
            loss_weights=loss_weights,
            schedule=schedule,
            callbacks=callbacks,
            run_dir=run_dir,
            saving=saving,
            seed=seed,
            unpack=unpack,
            regularize=regularize,
            accumulate=accumulate,
            freeze=freeze,
            on_nan=on_nan,
            jit=jit,
            verbose=verbose,
            log_every=log_every,
            tensorboard=tensorboard,
            profile=profile,
            read_ahead=read_ahead,
        )
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"model must be a Keras model; got {arguments.describe(model)}. The order is model, loss, "
                "optimizer. A model of tf_keras needs TF_USE_LEGACY_KERAS=1 set before TensorFlow is imported."
            )
        self.model = model
        self._learner = Learner(self, options.objective(loss, optimizer))
        self._open_run, self._start_from = OpenRun(self._learner, options), Start()

    @classmethod
    def from_config(cls, model: Model, settings: Mapping[str, Any], **objects: Any) -> Trainer:
        """A trainer from plain values, as read from JSON or YAML. `objects` adds those that are not plain."""
        given, pretrained = config.trainer_arguments({**settings, **objects})
        trainer = cls(model, **given)
        folder = trainer._open_run.saver.folder
        if pretrained and compat.is_built(model) and not (folder and folder.state_names()):
            weights.load_weights(model, **pretrained)
        else:
            trainer._start_from = Start(pretrained=pretrained)
        return trainer

    def register(self, name: str, model: Layer | None = None, optimizer: Optimizer | None = None) -> None:
        """Make another model or layer, another optimizer, or both part of the run, for a custom step."""
        if not isinstance(name, str) or name in (*self._learner.models, *self._learner.updaters):
            raise ValueError(f"register needs a new name; got {arguments.describe(name)}.")
        if self._open_run.status is not Status.CLOSED:
            raise RuntimeError("Call register before training begins.")
        if model is not None and not (isinstance(model, keras.layers.Layer) and model.weights):
            raise ValueError(f"register needs a built Keras model or layer; got {arguments.describe(model)}.")
        if optimizer is not None and not compat.is_optimizer(optimizer):
            raise TypeError(f"register needs a Keras optimizer object; got {arguments.describe(optimizer)}.")
        if model is not None:
            self._learner.models[name] = model
        if optimizer is not None:
            self._learner.add_optimizer(name, optimizer)

    def fit(
        self,
        train: Data,
        val: Data | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | Mapping[int, int] = 32,
        shuffle: bool = True,
        steps: int | None = None,
        val_steps: int | None = None,
        val_every: int | None = None,
        max_steps: int | None = None,
        max_time: float | None = None,
        resume: bool | StrPath = True,
    ) -> History:
        """Train until the run has `epochs` epochs or `max_steps` steps, or this call `max_time` seconds."""
        request = Request(
            train=train,
            val=val,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            steps=steps,
            val_steps=val_steps,
            val_every=val_every,
            max_steps=max_steps,
            max_time=max_time,
            resume=resume,
            start=self._start_from,
        )
        if epochs is None and max_steps is None and max_time is None:
            raise ValueError("fit needs to know when to stop: pass epochs=, max_steps= or max_time=.")
        loop.train(self._open_run, request)
        return self.history

    def fit_one_epoch(
        self,
        train: Data,
        val: Data | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | Mapping[int, int] = 32,
        shuffle: bool = True,
        steps: int | None = None,
        val_steps: int | None = None,
        val_every: int | None = None,
        resume: bool | StrPath = True,
    ) -> dict[str, float]:
        """Train the run's next epoch and return its logs. `resume` applies to the first call."""
        request = Request(
            train=train,
            val=val,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            steps=steps,
            val_steps=val_steps,
            val_every=val_every,
            resume=self._open_run.status is not Status.CLOSED or resume,
            start=self._start_from,
            one_epoch=True,
        )
        loop.train(self._open_run, request)
        return self._open_run.last_logs()

    def evaluate(self, data: Data, *, batch_size: int = 32, steps: int | None = None) -> dict[str, float]:
        """The loss and metrics of the model on `data`. It does not disturb a run."""
        return evaluation.evaluate(self._open_run, Request(train=data, batch_size=batch_size, steps=steps))

    def restore(self, which: StrPath = "best") -> None:
        """Load weights alone: the run's "best" or "last", a weights file, a state, or a run folder's best."""
        path = self._weights_path(which)
        if path.suffix == state_file.SUFFIX:
            state.restore_weights(self.model, state_file.Saved(path, state_file.read(path)))
        else:
            weights.load_weights(self.model, path)
        self._open_run.final_weights.reset()

    def close(self) -> None:
        """End a run that is driven by `fit_one_epoch`: fire `on_train_end`, and free the folder."""
        phase.close(self._open_run)

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is None:
            self.close()
        else:
            with contextlib.suppress(CheckpointError):
                self._open_run.saver.wait(release=True)

    @property
    def optimizer(self) -> Any:
        return self._learner.updaters[""].given if "" in self._learner.updaters else None

    @property
    def history(self) -> History:
        return self._open_run.history

    @property
    def epoch(self) -> int | Tensor:
        """The number of finished epochs; before the first call, of the run in `run_dir`. In a step, a tensor."""
        return self._progress("epoch")

    @property
    def step(self) -> int | Tensor:
        """The number of batches trained on, likewise."""
        return self._progress("step")

    @property
    def timings(self) -> dict[str, float]:
        """Seconds of compute, data, callbacks, validation, saving and tracing; samples; samples a second."""
        return self._open_run.reporter.timings.report()

    @property
    def plan(self) -> str | None:
        """How the training step runs and why, once it has been traced."""
        return self._open_run.runners["train"].plan.describe()

    def _progress(self, name: str) -> Any:
        if current.context is not None:
            return getattr(current.context, name)
        folder = self._open_run.saver.folder
        if folder and self._open_run.status is Status.CLOSED and (saved := folder.newest_state()):
            return saved.state["progress"][name]
        return getattr(self._open_run.progress, name)

    def _weights_path(self, which: StrPath) -> Path:
        options = self._open_run.options
        stem = {"best": BEST, "last": LAST}.get(which) if isinstance(which, str) else None
        if stem and options.run_dir is None:
            raise ValueError(f"restore({which!r}) needs the trainer's run_dir. Without one, pass a path.")
        path = options.run_dir if stem else arguments.path("which", which)
        if not stem and not path.is_dir():
            return Path(path)
        names = [(stem or BEST) + suffix for suffix in (options.saving.suffix, ".h5", weights.KERAS_SUFFIX)]
        return Path(next((path / name for name in names if (path / name).exists()), path / names[0]))
