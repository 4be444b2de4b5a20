"""Changes to variables that happen only if a condition holds.

A graph takes a branch. Under XLA a branch would make a GPU wait for the host, so there it is a choice between values.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Tensor, Variable
from tftrain.engine.learner import unique


class Branches:
    def change(self, condition: Tensor, touched: Sequence[Variable], change: Callable[[], None]) -> None:
        tf.cond(condition, change, lambda: None)

    def undo(self, keep: Tensor, variables: Sequence[Variable], before: Sequence[Any]) -> None:
        """Unless `keep`."""

        def put_back() -> None:
            for variable, value in zip(variables, before, strict=True):
                compat.write(variable, value)

        if variables:
            tf.cond(keep, lambda: None, put_back)


class Choices(Branches):
    """Makes the change, and then chooses between the old values and the new."""

    def change(self, condition: Tensor, touched: Sequence[Variable], change: Callable[[], None]) -> None:
        variables = unique(map(compat.tf_variable, touched))
        before = [variable.read_value() for variable in variables]
        chosen = self._make(condition, variables, change)
        left = [pair for pair in zip(variables, before, strict=True) if id(pair[0]) not in chosen]
        self.undo(condition, [variable for variable, _ in left], [value for _, value in left])

    def undo(self, keep: Tensor, variables: Sequence[Variable], before: Sequence[Any]) -> None:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(tf.where(keep, variable.read_value(), value), read_value=False)

    def _make(self, condition: Tensor, variables: Sequence[Variable], change: Callable[[], None]) -> set[int]:
        """Returns the variables for which the choice has been made already."""
        change()
        return set()


class EarlyChoices(Choices):
    """Chooses within each assignment. No old value then outlives its update, which saves a copy of all of Adam's state.

    It is for Keras's own optimizers. A user's might keep a trace of its assignments, with our condition in it.
    """

    def __init__(self, optimizers: Sequence[Any]) -> None:
        self._optimizers = optimizers

    def _make(self, condition: Tensor, variables: Sequence[Variable], change: Callable[[], None]) -> set[int]:
        chosen: set[int] = set()

        def methods(variable: Variable) -> dict[str, Any]:
            def assign(new: Callable[[Tensor], Tensor], *rest: Any, **named: Any) -> Any:
                chosen.add(id(variable))
                old = variable.read_value()
                return type(variable).assign(variable, tf.where(condition, new(old), old), *rest, **named)

            return {
                "assign": lambda value, *rest, **named: assign(lambda _: value, *rest, **named),
                "assign_add": lambda delta, *rest, **named: assign(lambda old: old + delta, *rest, **named),
                "assign_sub": lambda delta, *rest, **named: assign(lambda old: old - delta, *rest, **named),
            }

        with contextlib.ExitStack() as patches:
            for variable in variables:
                patches.enter_context(compat.patched(variable, **methods(variable)))
            for optimizer in self._optimizers:  # Keras 2 would keep a trace of each update.
                patches.enter_context(compat.patched(optimizer, jit_compile=False))
            change()
        return chosen
