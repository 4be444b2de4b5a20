"""The learning rate: `schedule(epoch) * scale`, where a write from outside changes `scale`."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.compat.types import Optimizer
from tftrain.errors import warn
from tftrain.support.types import RateFunction


@dataclass
class _Scaling:
    scale: float = 1.0
    written: float | None = None  # What the variable held when we last looked.


class Rate:
    """Of an optimizer, or of all within a `MultiOptimizer`.

    The highest of those is the run's rate. Under a schedule, the others keep their proportion to it.
    """

    def __init__(self) -> None:
        self.optimizers: list[Any] = []
        self.schedule: RateFunction | None = None
        self._proportions: list[float] = []
        self.reset()

    def follow(self, optimizers: Sequence[Optimizer]) -> None:
        new = [optimizer for optimizer in optimizers if not any(optimizer is known for known in self.optimizers)]
        for optimizer in sorted(new, key=lambda optimizer: -(_read(optimizer) or 0)):
            self.optimizers.append(optimizer)
            own, highest = _read(optimizer), _read(self.optimizers[0])
            self._proportions.append(own / highest if own is not None and highest else 1.0)
            self._scalings.append(_Scaling(self._proportions[-1]))

    def reset(self) -> None:
        self._scalings = list(map(_Scaling, self._proportions))
        self._scheduled = 0.0  # The schedule's value behind what was written.

    @property
    def writable(self) -> bool:
        return not any(callable(compat.rate_source(optimizer)) for optimizer in self.optimizers)

    @property
    def needs_length(self) -> bool:
        return bool(getattr(self.schedule, "every_step", False))

    @property
    def of_updates(self) -> RateFunction | None:
        return getattr(self.schedule, "of_updates", None)

    @property
    def every_step(self) -> bool:
        """Whether the compiled loop assigns the rate."""
        return self.needs_length or self.of_updates is not None

    def read(self) -> list[float | None]:
        """None where the rate is a function, or a Keras schedule."""
        return list(map(_read, self.optimizers))

    def write(self, rates: Sequence[float | None] | None) -> None:
        for optimizer, rate in zip(self.optimizers, rates or (), strict=False):
            if rate is not None and not callable(source := compat.rate_source(optimizer)):
                compat.write(source, np.float64(rate))

    def begin_epoch(self, epoch: int) -> None:
        if self.schedule is not None:
            self._absorb_outside_writes()
            done, factors = self.for_updates(0) if self.of_updates else (0, [1.0])
            if done and not factors[0]:
                warn(
                    "The schedule by update has reached a rate of 0. It counts all of the optimizer's updates, also "
                    "those of earlier calls. Give it more updates, or start it anew with a new optimizer."
                )
            value = self._value(epoch) * factors[0]
            self.write([value * scaling.scale for scaling in self._scalings])
            self._note_written(epoch)

    def for_steps(self, epoch: int, positions: range, length: int | None) -> np.ndarray | None:
        """The rates of a per-step schedule, which the compiled loop assigns: a row a step, a column an optimizer."""
        if not self.every_step:
            return None
        self._absorb_outside_writes()
        values = [self._value(self._at(epoch, position, length)) for position in positions]
        return np.outer(values, [scaling.scale for scaling in self._scalings])

    def for_updates(self, further_steps: int) -> tuple[int, list[float]]:
        """The updates done, and a factor for that number and each that so many more gradients can bring.

        Only the device knows which batches make an update, so the compiled loop picks the factor.
        """
        first, last = (int(compat.updates_done(self.optimizers[0], steps)) for steps in (0, further_steps))
        return first, [_checked(self.of_updates, number, "update") for number in range(first, last + 1)]

    def steps_ran(self, epoch: int, last_position: int, length: int | None) -> None:
        if self.every_step:
            self._note_written(self._at(epoch, last_position, length))

    def get_state(self) -> dict[str, Any]:
        return {"rates": self.read(), "scalings": list(map(asdict, self._scalings)), "scheduled": self._scheduled}

    def set_state(self, state: dict[str, Any]) -> None:
        self.write(state["rates"])
        self._scalings[: len(state["scalings"])] = [_Scaling(**saved) for saved in state["scalings"]]
        del self._scalings[len(self.optimizers) :]
        self._scheduled = state["scheduled"]

    def _note_written(self, epoch: float) -> None:
        self._scheduled = self._value(epoch)
        for scaling, current in zip(self._scalings, self.read(), strict=True):
            scaling.written = current
        if self.of_updates and self._scalings[0].scale:
            self._scheduled = (self._scalings[0].written or 0) / self._scalings[0].scale

    def _at(self, epoch: int, position: int, length: int | None) -> float:
        return epoch + position / length if self.needs_length and length else epoch

    def _absorb_outside_writes(self) -> None:
        for scaling, current in zip(self._scalings, self.read(), strict=True):
            if current is not None and scaling.written not in (None, current) and self._scheduled:
                scaling.scale = current / self._scheduled
            scaling.written = current

    def _value(self, epoch: float) -> float:
        return _checked(getattr(self.schedule, "of_epoch", self.schedule), epoch, "epoch")


def _checked(schedule: RateFunction | None, at: float, unit: str) -> float:
    assert schedule is not None
    value = schedule(at)
    try:
        if math.isfinite(value) and value >= 0:
            return float(value)
    except TypeError:
        pass
    raise ValueError(f"schedule must give a finite rate of 0 or more; at {unit} {at} it gave {value!r}.")


def _read(optimizer: Optimizer) -> float | None:
    source = compat.rate_source(optimizer)
    return None if callable(source) else float(compat.read(source))
