"""The values that the suite passes around."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class New:
    """An argument with state of its own, which each run must make anew."""

    label: str
    make: Callable[[], Any]

    def __repr__(self):
        return self.label


@dataclass(frozen=True, eq=False)
class Case:
    """A subject with the options under test."""

    name: str
    subject: Any
    options: dict = field(default_factory=dict)
    use: str = ""  # How it is handed over, where there is more than one way.

    def __str__(self):
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{self.name}({options}) {self.use}".strip()


@dataclass(frozen=True)
class Part:
    """A part of the loss that counts something other than samples."""

    name: str
    loss: Any
    counted: Callable  # From a batch's x and this part's targets to a 0 or 1 for each value of the loss.
    key: str | int | None = None  # Among several outputs.
    factor: float = 1.0


@dataclass
class Setup:
    """A model and all that it trains with. `train` and `val` are lists of batches."""

    model: Any
    loss: Any
    optimizer: Any
    train: list
    val: list
    metrics: Any = None
    weighted_metrics: Any = None
    loss_weights: Any = None
    options: dict = field(default_factory=dict)  # Of `Trainer`, which `Model.fit` does not have.
    epochs: int = 2
    steps: int | None = None
    parts: Sequence[Part] = ()
    schedule: Any = None  # The optimizer's, which Keras has no public name for.
    averaged: bool = False
    renamed: dict = field(default_factory=dict)  # From Keras's name for a nested output to its key and place.
    predicts: bool = False  # Its one output has a column for each case, by which a fresh model checks a weights file.
    tolerance: float = 2e-5


@dataclass(frozen=True)
class Way:
    """How tftrain is driven."""

    entry: str = "Trainer"
    jit: bool | str = False
    compiled: bool = False  # The settings come from `model.compile`, with `loss=None`.
    resumed: bool = False  # It stops within an epoch, and a fresh model goes on from the state.
    suffix: str = ".h5"  # Of the weights file, where a setup goes through one.

    def __str__(self):
        flags = [name for name in ("compiled", "resumed") if getattr(self, name)]
        return "-".join([self.entry, {False: "graph", True: "xla"}.get(self.jit, self.jit), *flags])


@dataclass(frozen=True)
class Pack:
    """Cases that share a run."""

    name: str
    cases: tuple[Case, ...]
    build: Callable[[Sequence[Case]], Setup]
    ways: tuple[Way, ...]


@dataclass(frozen=True)
class Kind:
    """All the cases of one kind of subject, before any is skipped."""

    name: str
    cases: list[Case]
    pack: Callable[[list[Case]], list[Pack]]
    quick: int  # How many of its packs are in the quick sample.


def tag(index):
    """Marks the layers and logs of a pack's case, so that a wrong value can be traced to it."""
    return f"case{index:03}"
