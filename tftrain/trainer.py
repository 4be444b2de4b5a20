"""`Trainer`: the public face of the loop."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from tftrain import compat, config
from tftrain.checkpoint import state as snapshot
from tftrain.compat import keras
from tftrain.engine.learner import Learner
from tftrain.engine.steps import Steps, current
from tftrain.engine.updates import Updater
from tftrain.errors import CheckpointError
from tftrain.history import History
from tftrain.loop.epochs import Loop
from tftrain.run.options import Options, Request, as_setting, optimizer_setting
from tftrain.run.run import Run
from tftrain.storage import state_file, weights
from tftrain.storage.folder import BEST, LAST
from tftrain.storage.saving import Saving
from tftrain.support import arguments

_Path = str | os.PathLike[str]
_RECORDED = (
    *("metrics", "weighted_metrics", "loss_weights", "schedule", "callbacks", "saving", "seed"),
    *("regularize", "accumulate", "freeze", "on_nan", "jit"),
)


class Trainer(Steps):
    """Trains a Keras model. docs/reference.md describes each option.

    Subclasses may override `compute_loss`, `train_step` and `val_step`.
    """

    def __init__(
        self,
        model: Any,
        loss: Any,
        optimizer: Any = None,
        *,
        metrics: Any = (),
        weighted_metrics: Any = (),
        loss_weights: Any = None,
        schedule: Callable[[Any], float] | None = None,
        callbacks: Any = (),
        run_dir: _Path | None = None,
        saving: Saving = Saving(),  # noqa: B008  (It is frozen.)
        seed: int | None = None,
        unpack: Callable[[Any], Any] | None = None,
        regularize: bool = True,
        accumulate: int = 1,
        freeze: Mapping[Any, int] | None = None,
        on_nan: Literal["raise", "skip"] = "raise",
        jit: bool | Literal["auto", "eager"] = "auto",
        verbose: int | Literal["auto"] = "auto",
        log_every: int = 100,
        tensorboard: bool = False,
        profile: tuple[int, int] | None = None,
        read_ahead: bool = True,
    ) -> None:
        given = locals()
        options = Options(**{name: given[name] for name in Options.__annotations__})
        if not isinstance(model, keras.Model):
            raise TypeError(
                f"model must be a Keras model; got {arguments.describe(model)}. The order is model, loss, "
                "optimizer. A model of tf_keras needs TF_USE_LEGACY_KERAS=1 set before TensorFlow is imported."
            )
        self.model = model
        self._learner = Learner(self, options.objective(loss, optimizer))
        self._loop = Loop(Run(self._learner, options))
        self._record_settings()

    @classmethod
    def from_config(cls, model: Any, settings: Mapping[str, Any], **objects: Any) -> Trainer:
        """A trainer from plain values, as read from JSON or YAML. `objects` adds those that are not plain."""
        given, pretrained = config.trainer_arguments({**settings, **objects})
        trainer = cls(model, **given)
        folder = trainer._loop.keeper.folder
        if pretrained and compat.is_built(model) and not (folder and folder.state_names()):
            weights.load_weights(model, **pretrained)
        else:
            trainer._loop.opener.pretrained = pretrained
        return trainer

    def register(self, name: str, model: Any = None, optimizer: Any = None) -> None:
        """Make another model or layer, another optimizer, or both part of the run, for a custom step."""
        run = self._loop.run
        if not isinstance(name, str) or name in (*self._learner.models, *self._learner.updaters):
            raise ValueError(f"register needs a new name; got {arguments.describe(name)}.")
        if self._loop.opener.is_live:
            raise RuntimeError("Call register before training begins.")
        if model is not None and not (isinstance(model, keras.layers.Layer) and model.weights):
            raise ValueError(f"register needs a built Keras model or layer; got {arguments.describe(model)}.")
        if optimizer is not None and not compat.is_optimizer(optimizer):
            raise TypeError(f"register needs a Keras optimizer object; got {arguments.describe(optimizer)}.")
        if model is not None:
            self._learner.models[name] = model
        if optimizer is not None:
            self._learner.updaters[name] = Updater(optimizer, self._learner.replicas, run.setup.uses_float16())

    def fit(
        self,
        train: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | Mapping[int, int] = 32,
        shuffle: bool = True,
        steps: int | None = None,
        val_steps: int | None = None,
        val_every: int | None = None,
        max_steps: int | None = None,
        max_time: float | None = None,
        resume: bool | _Path = True,
    ) -> History:
        """Train until the run has `epochs` epochs or `max_steps` steps, or this call `max_time` seconds."""
        request = Request(**{name: value for name, value in locals().items() if name != "self"})
        if epochs is None and max_steps is None and max_time is None:
            raise ValueError("fit needs to know when to stop: pass epochs=, max_steps= or max_time=.")
        loop = self._training_loop()
        with loop.call(request):
            loop.all_epochs()
        return self.history

    def fit_one_epoch(
        self,
        train: Any,
        val: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | Mapping[int, int] = 32,
        shuffle: bool = True,
        steps: int | None = None,
        val_steps: int | None = None,
        val_every: int | None = None,
        resume: bool | _Path = True,
    ) -> dict[str, float]:
        """Train the run's next epoch and return its logs. `resume` applies to the first call."""
        request = Request(**{name: value for name, value in locals().items() if name != "self"})
        request.resume = self._loop.opener.is_live or request.resume
        loop = self._training_loop()
        with loop.call(request):
            loop.one_epoch()
        return loop.run.last_logs()

    def evaluate(self, data: Any, *, batch_size: int = 32, steps: int | None = None) -> dict[str, float]:
        """The loss and metrics of the model on `data`. It does not disturb a run."""
        return self._loop.evaluate(Request(train=data, batch_size=batch_size, steps=steps))

    def restore(self, which: _Path = "best") -> None:
        """Load weights alone: the run's "best" or "last", a weights file, a state, or a run folder's best."""
        run = self._loop.run
        path = self._weights_path(which)
        if path.suffix == state_file.SUFFIX:
            snapshot.restore_weights(self.model, state_file.read(path), path)
        else:
            weights.load_weights(self.model, path)
        run.replaced = None

    def close(self) -> None:
        """End a run that is driven by `fit_one_epoch`: fire `on_train_end`, and free the folder."""
        self._loop.close()

    def __enter__(self) -> Trainer:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is None:
            self.close()
        else:
            with contextlib.suppress(CheckpointError):
                self._loop.keeper.wait(release=True)

    @property
    def optimizer(self) -> Any:
        return self._learner.updaters[""].given if "" in self._learner.updaters else None

    @property
    def history(self) -> History:
        return self._loop.run.history

    @property
    def epoch(self) -> Any:
        """The number of finished epochs; before the first call, of the run in `run_dir`. In a step, a tensor."""
        return self._progress("epoch")

    @property
    def step(self) -> Any:
        """The number of batches trained on, likewise."""
        return self._progress("step")

    @property
    def timings(self) -> dict[str, float]:
        """Seconds of compute, data, callbacks, validation, saving and tracing; samples; samples a second."""
        return self._loop.reporter.timings.report()

    @property
    def plan(self) -> str | None:
        """How the training step runs and why, once it has been traced."""
        plan = self._loop.run.runners["train"].plan
        return plan.mode and f"{plan.mode}: {plan.reason}"

    def _record_settings(self, with_optimizer: bool = True) -> None:
        run, main = self._loop.run, self._learner.updaters.get("")
        run.settings.update(loss=as_setting(self._learner.objective.loss), replicas=self._learner.replicas.count)
        if with_optimizer:
            run.settings["optimizer"] = main and optimizer_setting(main.optimizer)
        run.settings.update({name: as_setting(getattr(run.options, name)) for name in _RECORDED})

    def _training_loop(self) -> Loop:
        self._learner.follow_model()
        if not self._learner.updaters and not self._loop.run.setup.uses_models_step(training=True):
            raise ValueError("Training needs an optimizer: pass optimizer=, or compile the model with one.")
        return self._loop

    def _progress(self, name: str) -> Any:
        if current.context is not None:
            return getattr(current.context, name)
        folder = self._loop.keeper.folder
        if folder and not self._loop.opener.is_live and (found := folder.newest_state()):
            return found[1]["progress"][name]
        return getattr(self._loop.run.progress, name)

    def _weights_path(self, which: _Path) -> Path:
        options = self._loop.run.options
        stem = {"best": BEST, "last": LAST}.get(which) if isinstance(which, str) else None
        if stem and options.run_dir is None:
            raise ValueError(f"restore({which!r}) needs the trainer's run_dir. Without one, pass a path.")
        path = options.run_dir if stem else arguments.path("which", which)
        if not stem and not path.is_dir():
            return Path(path)
        names = [(stem or BEST) + suffix for suffix in (options.saving.suffix, ".h5", weights.KERAS_SUFFIX)]
        return Path(next((path / name for name in names if (path / name).exists()), path / names[0]))
