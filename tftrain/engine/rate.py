"""The learning rate: `schedule(epoch) * scale`, where a write from outside changes `scale`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tftrain import compat


class Rate:
    def __init__(self, optimizer: Any, schedule: Callable[[float], float] | None) -> None:
        source = None if optimizer is None else compat.rate_source(optimizer)
        self._variable = None if callable(source) else source
        self.optimizer, self.schedule = optimizer, schedule
        self.forget()

    def forget(self) -> None:
        self.scale = 1.0
        self._written: float | None = None  # What the variable held when we last looked.
        self._scheduled = 0.0  # The schedule's value behind that.

    @property
    def writable(self) -> bool:
        return self._variable is not None

    @property
    def every_step(self) -> bool:
        return bool(getattr(self.schedule, "every_step", False))

    def read(self) -> float | None:
        return float(compat.read(self._variable)) if self.writable else None

    def write(self, rate: float | None) -> None:
        if self.writable and rate is not None:
            compat.write(self._variable, np.float64(rate))

    def begin_epoch(self, epoch: int) -> None:
        if self.schedule is not None:
            self._absorb_outside_write()
            self._scheduled = self._value(epoch)
            self.write(self._scheduled * self.scale)
            self._written = self.read()

    def for_steps(self, epoch: int, positions: range, length: int | None) -> list[float]:
        """The rates of a per-step schedule, which the compiled loop assigns."""
        if not (self.every_step and length):
            return []
        self._absorb_outside_write()
        return [self._value(epoch + position / length) * self.scale for position in positions]

    def steps_ran(self, epoch: int, last_position: int, length: int | None) -> None:
        if self.every_step and length:
            self._scheduled = self._value(epoch + last_position / length)
            self._written = self.read()

    def get_state(self) -> dict[str, Any]:
        return {
            "rate": self.read(),
            "scale": self.scale,
            "written": self._written,
            "scheduled": self._scheduled,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.write(state["rate"])
        self.scale, self._written, self._scheduled = state["scale"], state["written"], state["scheduled"]

    def _absorb_outside_write(self) -> None:
        current = self.read()
        if current is not None and self._written is not None and current != self._written and self._scheduled:
            self.scale = current / self._scheduled
        self._written = current

    def _value(self, epoch: float) -> float:
        assert self.schedule is not None
        value = self.schedule(epoch)
        try:
            if math.isfinite(value) and value >= 0:
                return float(value)
        except TypeError:
            pass
        raise ValueError(f"schedule must give a finite rate of 0 or more; at epoch {epoch} it gave {value!r}.")
