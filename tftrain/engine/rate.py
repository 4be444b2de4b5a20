"""The learning rate: `schedule(epoch) * scale`, where a write from outside changes `scale`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.compat.types import Optimizer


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
        self.schedule: Callable[[float], float] | None = None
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
    def every_step(self) -> bool:
        return bool(getattr(self.schedule, "every_step", False))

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
            self.write([self._value(epoch) * scaling.scale for scaling in self._scalings])
            self._note_written(epoch)

    def for_steps(self, epoch: int, positions: range, length: int | None) -> np.ndarray | None:
        """The rates of a per-step schedule, which the compiled loop assigns: a row a step, a column an optimizer."""
        if not (self.every_step and length):
            return None
        self._absorb_outside_writes()
        values = [self._value(epoch + position / length) for position in positions]
        return np.outer(values, [scaling.scale for scaling in self._scalings])

    def steps_ran(self, epoch: int, last_position: int, length: int | None) -> None:
        if self.every_step and length:
            self._note_written(epoch + last_position / length)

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

    def _absorb_outside_writes(self) -> None:
        for scaling, current in zip(self._scalings, self.read(), strict=True):
            if current is not None and scaling.written not in (None, current) and self._scheduled:
                scaling.scale = current / self._scheduled
            scaling.written = current

    def _value(self, epoch: float) -> float:
        assert self.schedule is not None
        value = self.schedule(epoch)
        try:
            if math.isfinite(value) and value >= 0:
                return float(value)
        except TypeError:
            pass
        raise ValueError(f"schedule must give a finite rate of 0 or more; at epoch {epoch} it gave {value!r}.")


def _read(optimizer: Optimizer) -> float | None:
    source = compat.rate_source(optimizer)
    return None if callable(source) else float(compat.read(source))
