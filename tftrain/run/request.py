"""What one call asks for: its data, its limits, and how it finds its run."""

import functools
import math
import numbers
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from tftrain.compat.types import Data
from tftrain.data import kinds
from tftrain.data.arrays import Arrays
from tftrain.engine import class_weights
from tftrain.run.origins import Origin
from tftrain.run.progress import Call, Limits, Progress
from tftrain.storage.state_file import Saved
from tftrain.support import arguments, urls


class Wording(NamedTuple):
    """How messages refer to the caller's arguments, and what they advise."""

    train: str = "train"
    val: str = "val"
    steps: str = "steps"
    val_steps: str = "val_steps"
    epochs: str = "epochs"
    start_over: str = "pass resume=False"
    undo_stop: str = "pass a state's path as resume="
    val_freq: str = "val_freq"
    val_batch_size: str = "val_batch_size"


class Start(NamedTuple):
    """A caller may count the epochs itself. It then also has stages: a phase that follows one that has ended is a new
    stage, with a fresh optimizer, if the optimizer or the trainable weights differ, or if epochs are left out."""

    epoch: int | None = None  # The run starts over if it is past this one.
    saved: Saved | None = None  # The state to go on from. Without it, the model and optimizer are taken as they are.
    has_weights: bool = False  # Those of `saved`, which the caller may have changed since.
    new_optimizer: bool = False
    optimizer_origin: Origin | None = None
    pretrained: Mapping[str, Any] | None = None  # The arguments of `load_weights`, for a run that starts from nothing.


@dataclass(frozen=True, kw_only=True)
class Request:
    train: Data | None = None
    val: Any = None
    batch_size: int | Mapping[int, int] = 32
    val_batch_size: int | None = None
    shuffle: bool | str = True
    class_weight: Any = None
    restart: bool = True
    steps: int | None = None
    val_steps: int | None = None
    val_every: int | None = None
    val_freq: int | Collection[int] = 1
    initial_epoch: int = 0
    epochs: int | None = None
    max_steps: int | None = None
    max_time: float | None = None
    resume: Any = True
    one_epoch: bool = False
    save_period: int = 1
    batches_a_hook: int = 1  # Keras's `steps_per_execution`.
    ignore_extras: bool = False  # The items of a batch after the second.
    # A call with a number does not extend the run: it counts its own epochs and steps, and follows the earlier ones.
    number: int | None = None
    call: Call = field(default_factory=Call)  # Its place, which `within` finds.
    start: Start = field(default_factory=Start)
    wording: Wording = field(default_factory=Wording)

    def __post_init__(self) -> None:
        for name in ("steps", "val_steps", "val_every", "val_batch_size", "epochs", "max_steps"):
            vars(self)[name] = arguments.optional_count(getattr(self.wording, name, name), getattr(self, name))
        is_switch = isinstance(self.resume, (bool, np.bool_))
        vars(self).update(
            save_period=arguments.count("save_period", self.save_period),
            shuffle=arguments.choice("shuffle", self.shuffle, (True, False, "batches")),
            restart=arguments.choice("restart", self.restart, (True, False)),
            class_weight=class_weights.checked(self.class_weight),
            initial_epoch=arguments.count("initial_epoch", self.initial_epoch, 0),
            val_freq=_counts(self.wording.val_freq, self.val_freq),
            max_time=None if self.max_time is None else arguments.number("max_time", self.max_time, positive=True),
            resume=bool(self.resume) if is_switch else urls.location("resume", self.resume),
        )
        if isinstance(self.val, numbers.Real):
            vars(self).update(zip(("train", "val"), split("val", self.train, self.val), strict=True))
        if kinds.are_named_sets(self.val, self.train) and not (self.val and all(map(_is_name, self.val))):
            raise ValueError(f"The sets of {self.wording.val} need names, such as 'clean'; got {list(self.val)}.")
        if self.val is None and self.val_every is not None:
            raise ValueError(f"val_every needs validation data, but {self.wording.val} is None.")
        if 0 not in self._batch_sizes():
            raise ValueError(f"batch_size as a dict {{first_epoch: size}} needs epoch 0; got {self.batch_size}.")

    @property
    def chosen_state(self) -> urls.Location | None:
        return None if isinstance(self.resume, bool) else self.resume

    @functools.cached_property
    def val_sets(self) -> dict[str, tuple[list[str], Data]]:
        """By its role: the prefixes of each set's logs, and its data. The first has the role "val"."""
        if not kinds.are_named_sets(self.val, self.train):
            return {} if self.val is None else {"val": (["val_"], self.val)}
        return {
            f"{self.wording.val}[{name!r}]" if place else "val": (["val_"] * (not place) + [f"val_{name}_"], data)
            for place, (name, data) in enumerate(self.val.items())
        }

    def data(self, role: str) -> Any:
        """The other roles are "train", and "data" for `evaluate`."""
        return self.train if role in ("train", "data") else self.val_sets.get(role, (None, None))[1]

    @property
    def limits(self) -> Limits:
        return (self.epochs, self.max_steps) if self.number is None else (-1 - self.number, None)

    def within(self, progress: Progress) -> "Request":
        """With its limits as totals for the run. The run's latest call can be gone on with, and be extended."""
        if self.number is None:
            return self
        number = min(self.number, len(progress.calls)) if self.resume is True else len(progress.calls) - 1
        first = max(progress.epoch + bool(progress.position), self.initial_epoch)
        call = Call(*[*progress.calls, (first, progress.step, first - self.initial_epoch)][number])
        epochs, max_steps = self.epochs and self.epochs + call.shift, self.max_steps and self.max_steps + call.step
        return replace(self, number=number, call=call, epochs=epochs, max_steps=max_steps)

    def reached(self, progress: Progress) -> tuple[int, int]:
        """The epoch and the step at which the run left this call, or stands within it."""
        if self.number is not None and self.is_behind(progress):
            return progress.calls[self.number + 1][:2]
        return progress.epoch, progress.step

    def stopped_by(self, progress: Progress) -> str:
        """For a call that has ended."""
        (epoch, step), is_behind = self.reached(progress), self.is_behind(progress)
        reasons = {
            "callback": progress.stopped and not is_behind,
            "epochs": epoch >= (self.epochs or math.inf),
            "max_steps": step >= (self.max_steps or math.inf),
            "max_time": self.max_time is not None,
        }
        return next((reason for reason, holds in reasons.items() if holds), "callback")

    def validates(self, epoch: int) -> bool:
        """At the end of the call's own `epoch`, from 0."""
        every = self.val_freq
        return self.val is not None and ((epoch + 1) % every == 0 if isinstance(every, int) else epoch + 1 in every)

    def has_work(self, progress: Progress) -> bool:
        if self.number is not None and self.number != len(progress.calls) - 1:
            return self.number == len(progress.calls)
        if progress.epoch >= (self.epochs or math.inf) or (progress.stopped and not progress.begun):
            return False
        return progress.step < (self.max_steps or math.inf) or (progress.begun and self._is_unfinished(progress))

    def lacks_only_its_end(self, progress: Progress) -> bool:
        at_limit = progress.stopped or progress.epoch == self.epochs
        return (
            at_limit
            and self.number in (None, len(progress.calls) - 1)
            and not progress.begun
            and self._is_unfinished(progress)
        )

    def is_done(self, progress: Progress) -> bool:
        return not self.has_work(progress) and not self.lacks_only_its_end(progress)

    def is_behind(self, progress: Progress) -> bool:
        """Whether the run has finished this call, and has gone on to another."""
        if self.number is not None:
            return self.number < len(progress.calls) - 1
        return self.is_done(progress) and self.limits in progress.finished and self.limits != progress.limits

    def had_begun(self, progress: Progress) -> bool:
        """Whether the run stopped within this call, rather than before it."""
        return not progress.ended and (progress.begun or not self.one_epoch)

    def _is_unfinished(self, progress: Progress) -> bool:
        is_past = progress.step > (self.max_steps or math.inf)
        return not progress.ended and not is_past and self.limits not in progress.finished

    def batch_size_at(self, epoch: int) -> int:
        """Of the call's own `epoch`."""
        sizes = self._batch_sizes()
        return sizes[max(first for first in sizes if first <= epoch)]

    def _batch_sizes(self) -> dict[int, int]:
        sizes = self.batch_size if isinstance(self.batch_size, Mapping) else {0: self.batch_size}
        return {
            arguments.count("An epoch in batch_size", epoch, 0): arguments.count("batch_size", size)
            for epoch, size in sizes.items()
        }


def split(name: str, data: object, fraction: object) -> tuple[Any, Any]:
    """The training data, and the validation data that is held out of it."""
    if not 0 < (share := arguments.number(name, fraction)) < 1:
        raise ValueError(f"{name} as a fraction must be between 0 and 1; got {fraction}.")
    if not kinds.are_arrays(data):
        raise ValueError(f"{name}={fraction} can only split arrays; the data is {arguments.describe(data)}.")
    return Arrays(data, "train").split(share)


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name != ""


def _counts(name: str, value: Any) -> int | frozenset[int]:
    if isinstance(value, Collection):
        return frozenset(arguments.count(f"An epoch in {name}", epoch, 0) for epoch in value)
    return arguments.count(name, value)
