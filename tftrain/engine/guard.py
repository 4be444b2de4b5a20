"""One training step under the guard: a batch with a non-finite loss or gradient changes nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tftrain import compat
from tftrain.engine.forward import Forward, probe
from tftrain.engine.setup import Setup

# The columns of a step's record. The logged values follow them.
STATUS, CULPRIT, RATE, VALUES = range(4)
GOOD, BAD, NOT_RUN = range(3)


class Orders(NamedTuple):
    """What the loop tells one step. They are floats, which a GPU can use without waiting for the host."""

    rate: Any
    ends_group: Any
    bad_in_a_row: Any
    patience: Any  # After this many bad batches in a row, the steps of the call do nothing.


class GuardedStep:
    def __init__(self, setup: Setup, forward: Forward, accumulates: bool, sets_rate: bool, xla: bool) -> None:
        self._setup, self._forward = setup, forward
        self._accumulates, self._sets_rate, self._xla = accumulates, sets_rate, xla

    def suspects(self) -> list[str]:
        """What each value of the CULPRIT column stands for."""
        forward = self._forward
        if forward.own_step:
            return [*forward.probed, *(f"the update of {compat.variable_name(v)}" for v in forward.written)]
        names = [compat.variable_name(variable) for _, variables in forward.updates for variable in variables]
        return [*forward.probed, *(f"the gradient of {name}" for name in names)]

    def __call__(self, leaves: Sequence[Any], samples: Any, orders: Orders) -> tuple[Any, Any]:
        """The step's record, and the new count of bad batches in a row."""
        forward, main = self._forward, self._setup.updaters.get("")
        if not forward.training:
            values = forward(leaves, samples)["values"]
            return tf.concat([tf.zeros([VALUES], tf.float64), values], 0), orders.bad_in_a_row
        alive = orders.bad_in_a_row < orders.patience
        if main is not None and self._sets_rate:
            compat.write(compat.rate_source(main.optimizer), tf.where(alive, orders.rate, main.rate()))
        rate = tf.constant(float("nan")) if main is None else main.rate()
        before = [variable.read_value() for variable in forward.written]
        result = forward(leaves, samples)

        watched = [[variable.read_value() for variable in forward.written]] if forward.own_step else []
        watched += self._setup.replicas.first(result["gradients"])
        probes = [tf.stack([probe(value) for value in group]) for group in watched if group]
        finite = tf.math.is_finite(tf.concat([tf.cast(result["probes"], tf.float32), *probes], 0))
        sound = [tf.reduce_all(tf.math.is_finite(group)) for group in probes]
        excused = [updater.may_overflow() for updater, _ in forward.updates] or [False] * len(sound)
        good = alive & finite[forward.outputs]
        for is_sound, is_excused in zip(sound, excused, strict=True):
            good &= is_sound | is_excused
        bad_in_a_row = tf.where(good, 0.0, orders.bad_in_a_row + 1)

        self._undo_unless(good, before)
        self._update(result, good, sound, (orders.ends_group > 0) & (bad_in_a_row < orders.patience))
        status = tf.where(good, float(GOOD), tf.where(alive, float(BAD), float(NOT_RUN)))
        culprit = tf.argmin(tf.cast(finite, tf.float32))
        head = tf.stack([tf.cast(value, tf.float64) for value in (status, culprit, rate)])
        return tf.concat([head, result["values"]], 0), bad_in_a_row

    def _update(self, result: dict[str, Any], good: Any, sound: list[Any], ends_group: Any) -> None:
        updates = zip(self._forward.updates, result["gradients"], sound, strict=False)
        for (updater, variables), gradients, is_sound in updates:
            if self._accumulates:
                touched = updater.accumulators()
                self._when(good & is_sound, touched, updater.accumulate, gradients, variables, result["mass"])
            else:
                touched = [*variables, *updater.variables()]
                self._when(good & is_sound, touched, updater.apply, gradients, variables, self._xla)
            updater.adjust_loss_scale(good, is_sound)
        for updater in dict(self._forward.updates) if self._accumulates else ():
            touched = [*updater.trained, *updater.variables(), *updater.accumulators()]
            self._when(ends_group & (updater.mass > 0), touched, updater.apply_accumulated)

    def _when(self, condition: Any, touched: Sequence[Any], change: Callable[..., None], *args: Any) -> None:
        """Make a change to the `touched` variables if `condition` holds."""
        if self._xla:
            # XLA fuses the choice into the update, and a branch would make a GPU wait for the host.
            variables = [compat.tf_variable(variable) for variable in touched]
            before = [variable.read_value() for variable in variables]
            change(*args)
            _select(condition, variables, before)
        else:
            tf.cond(condition, lambda: change(*args), lambda: None)

    def _undo_unless(self, good: Any, before: list[Any]) -> None:
        written = self._forward.written

        def undo() -> None:
            for variable, value in zip(written, before, strict=True):
                variable.assign(value, read_value=False)

        if self._xla:
            _select(good, written, before)
        elif written:
            tf.cond(good, lambda: None, undo)


def _select(keep: Any, variables: Sequence[Any], before: Sequence[Any]) -> None:
    for variable, value in zip(variables, before, strict=True):
        variable.assign(tf.where(keep, variable.read_value(), value), read_value=False)
