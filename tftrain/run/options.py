"""The options of a trainer and of one call, checked as they come in."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.compat import keras
from tftrain.engine.learner import Objective
from tftrain.reporting import tensorboard
from tftrain.run import callbacks as hooks
from tftrain.schedules import Schedule
from tftrain.storage.saving import Saving
from tftrain.support import arguments


@dataclass(kw_only=True)
class Options:
    """`Trainer` documents them."""

    metrics: Any
    weighted_metrics: Any
    loss_weights: Any
    schedule: Callable[[float], float] | None
    callbacks: Any
    run_dir: Any
    saving: Saving
    seed: int | None
    unpack: Callable[[Any], Any] | None
    regularize: bool
    accumulate: int
    freeze: Any
    on_nan: str
    jit: Any
    verbose: Any
    log_every: int
    tensorboard: bool
    profile: tuple[int, int] | None
    read_ahead: bool

    def __post_init__(self) -> None:
        self.callbacks = hooks.checked(self.callbacks)
        self.run_dir = None if self.run_dir is None else arguments.path("run_dir", self.run_dir)
        self.seed = arguments.optional_count("seed", self.seed, 0)
        self.accumulate = arguments.count("accumulate", self.accumulate)
        self.log_every = arguments.count("log_every", self.log_every)
        self.regularize = arguments.choice("regularize", self.regularize, (True, False))
        self.tensorboard = arguments.choice("tensorboard", self.tensorboard, (True, False))
        self.read_ahead = arguments.choice("read_ahead", self.read_ahead, (True, False))
        self.on_nan = arguments.choice("on_nan", self.on_nan, ("raise", "skip"))
        self.jit = arguments.choice("jit", self.jit, ("auto", True, False, "eager"))
        self.verbose = arguments.choice("verbose", self.verbose, ("auto", 0, 1, 2))
        if not isinstance(self.saving, Saving):
            raise TypeError(f"saving must be a tftrain.Saving; got {arguments.describe(self.saving)}.")
        if self.unpack is not None and not callable(self.unpack):
            raise TypeError(f"unpack must be a function of a batch; got {arguments.describe(self.unpack)}.")
        self._check_schedule()
        self._check_tensorboard()

    def objective(self, loss: Any, optimizer: Any) -> Objective:
        return Objective(loss, optimizer, *(getattr(self, name) for name in Objective._fields[2:]))

    def _check_schedule(self) -> None:
        if self.schedule is None:
            return
        if isinstance(self.schedule, keras.optimizers.schedules.LearningRateSchedule):
            raise TypeError(
                "schedule= takes a function of the epoch, and a Keras LearningRateSchedule counts steps. "
                "Give it to the optimizer as its learning_rate."
            )
        if not callable(self.schedule):
            raise TypeError(f"schedule must be a function `epoch -> rate`; got {arguments.describe(self.schedule)}.")
        if any(isinstance(callback, keras.callbacks.LearningRateScheduler) for callback in self.callbacks):
            raise ValueError("schedule= and a LearningRateScheduler callback would both set the rate. Keep one.")

    def _check_tensorboard(self) -> None:
        if self.profile is not None:
            if not isinstance(self.profile, (tuple, list)) or len(self.profile) != 2:
                raise TypeError(f"profile must be (first_step, last_step); got {arguments.describe(self.profile)}.")
            first = arguments.count("The first step of profile", self.profile[0])
            self.profile = first, arguments.count("The last step of profile", self.profile[1], first)
        for name in ("tensorboard", "profile"):
            if getattr(self, name) and self.run_dir is None:
                raise ValueError(f"{name}= writes into the run's folder, so it needs run_dir= (or save_dir=).")
        if self.tensorboard:
            tensorboard.require_package("tensorboard=True")


@dataclass(kw_only=True)
class Request:
    """The data and the limits of one call."""

    train: Any = None
    val: Any = None
    batch_size: Any = 32
    shuffle: bool = True
    steps: int | None = None
    val_steps: int | None = None
    val_every: int | None = None
    epochs: int | None = None
    max_steps: int | None = None
    max_time: float | None = None
    resume: Any = True
    save_period: int = 1
    classic: bool = False

    def __post_init__(self) -> None:
        for name in ("steps", "val_steps", "val_every", "epochs", "max_steps"):
            setattr(self, name, arguments.optional_count(self.spelling(name), getattr(self, name)))
        self.save_period = arguments.count("save_period", self.save_period)
        self.shuffle = arguments.choice("shuffle", self.shuffle, (True, False))
        if self.max_time is not None:
            self.max_time = arguments.number("max_time", self.max_time, positive=True)
        is_switch = isinstance(self.resume, (bool, np.bool_))
        self.resume = bool(self.resume) if is_switch else arguments.path("resume", self.resume)
        if self.val is None and self.val_every is not None:
            raise ValueError(f"val_every needs validation data, but {self.spelling('val')} is None.")
        sizes = self.batch_size if isinstance(self.batch_size, Mapping) else {0: self.batch_size}
        self._sizes = {
            arguments.count("An epoch in batch_size", epoch, 0): arguments.count("batch_size", size)
            for epoch, size in sizes.items()
        }
        if 0 not in self._sizes:
            raise ValueError(f"batch_size as a dict {{first_epoch: size}} needs epoch 0; got {dict(sizes)}.")

    def batch_size_at(self, epoch: int) -> int:
        starts = sorted(self._sizes)
        return self._sizes[starts[bisect.bisect(starts, epoch) - 1]]

    def spelling(self, name: str) -> str:
        """What the caller calls an argument."""
        classic = {"train": "gen", "val": "gen_val", "steps": "epoch_step", "val_steps": "epoch_step_val"}
        return {**classic, "epochs": "Epoch"}.get(name, name) if self.classic else name


def as_setting(value: Any) -> Any:
    """JSON that says what a setting is, and is the same in every process."""
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, (Schedule, Path)):
        return str(value)
    if isinstance(value, Mapping):
        return {str(getattr(key, "name", key)): as_setting(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [as_setting(item) for item in value]
    if isinstance(value, Saving):
        return as_setting(dataclasses.asdict(value))
    if isinstance(value, functools.partial):
        return as_setting(value.func)
    if isinstance(value, keras.losses.Loss) and type(value).__module__.startswith(("keras.", "tf_keras.")):
        config = {key: item for key, item in value.get_config().items() if key not in ("name", "fn")}
        return {"class": type(value).__name__, **as_setting(config)}
    return getattr(value, "__name__", type(value).__name__)


def optimizer_setting(optimizer: Any) -> dict[str, Any]:
    """Without the name, which Keras numbers within a process."""
    if compat.is_multi(optimizer):
        return {"class": type(optimizer).__name__}
    try:
        config = {key: value for key, value in optimizer.get_config().items() if key != "name"}
    except NotImplementedError:  # A user's schedule without `get_config`.
        config = {}
    return {"class": type(optimizer).__name__, **as_setting(config)}


def differences(saved: Any, now: Any, name: str = "") -> list[tuple[str, Any, Any]]:
    """The dotted name, the saved value and the present value of each setting that differs."""
    if isinstance(saved, dict) and isinstance(now, dict):
        keys = dict.fromkeys([*saved, *now])
        return [found for key in keys for found in differences(saved.get(key), now.get(key), f"{name}.{key}")]
    return [] if saved == now else [(name.lstrip("."), saved, now)]
