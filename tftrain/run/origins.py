"""Tells whether a rerun script's optimizer is the one that its finished phase had.

The rerun skips that phase, so its optimizer is never seen. But the script makes it again: at the same distance from
`resume()`, counted in variables, and with the same rate. A new optimizer for the next phase differs in one of the two.
"""

import contextlib
from collections.abc import Iterator

from tftrain import compat
from tftrain.compat.types import Optimizer

Origin = tuple[int, float]


class Origins:
    def __init__(self) -> None:
        self._before: int | None = None
        self._after: int | None = None
        self._watching = contextlib.ExitStack()
        self._rates: dict[int, float] = {}
        self._latest: tuple[object, Origin | None] = None, None

    @contextlib.contextmanager
    def resuming(self) -> Iterator[None]:
        self._before = compat.serial_number()
        yield
        self._after = compat.serial_number()
        self._rates = self._watching.enter_context(compat.first_rates())

    def stop_watching(self) -> None:
        self._watching.close()

    def of(self, optimizer: Optimizer | str | None) -> Origin | None:
        """To be asked before a strategy makes the optimizer's variables anew."""
        if optimizer is not self._latest[0]:
            own, origin = compat.optimizer_serial_number(optimizer), None
            if own is not None and self._before is not None and self._after is not None:
                distance = own - (self._before if own < self._before else self._after)
                origin = distance, self._rates.get(id(compat.inner_optimizer(optimizer)), -1.0)
            self._latest = optimizer, origin
        return self._latest[1]
