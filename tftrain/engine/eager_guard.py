"""The guard of an eager step, where an update also runs its Python each time.

That Python may count, draw, keep tensors or make slots, and only what the optimizer and the constraints hold can be put
back. So a user's update runs as often as `Model.fit` would run it, unless a batch looks too large for it.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Tensor, Variable
from tftrain.engine.guard import MAX_SQUARED_NORM, GuardedStep, probes
from tftrain.engine.learner import unique
from tftrain.engine.stash import Stash
from tftrain.engine.updates import Updater, half_squared
from tftrain.errors import warn
from tftrain.support.memento import Memento


class EagerGuardedStep(GuardedStep):
    def _try_update(self, result: dict[str, Any], good: Tensor, sound: list[Any], ends_group: Tensor) -> Any:
        if self._learner.accumulates:
            culprit = self._accumulate(result, good, sound, bool(ends_group))
        else:
            culprit = _attempt(self._updaters, lambda: self._update(result, good, sound))
        if culprit is None:
            return good, tf.zeros([0])
        self._updated = unique([*self._updated, culprit])  # It may be a new slot.
        return tf.constant(False), tf.constant([math.nan if v is culprit else 0.0 for v in self._updated])

    def _accumulate(self, result: dict[str, Any], good: Tensor, sound: list[Any], ends_group: bool) -> Variable | None:
        sums = Stash(variable for updater in self._updaters for variable in updater.accumulator.variables())
        self._update(result, good, sound)
        gradients = [g for group, is_sound in zip(result["gradients"], sound, strict=True) if is_sound for g in group]
        is_large = sum(map(half_squared, gradients)) >= MAX_SQUARED_NORM
        holding = [updater for updater in self._updaters if good and updater.accumulator.holds_any()]
        tried = [updater for updater in holding if ends_group or is_large or not updater.has_users_rules()]
        culprit = _attempt(tried, lambda: [updater.apply_means() for updater in tried], keep=ends_group)
        if culprit is not None:
            sums.put_back()
        elif ends_group:
            for updater in tried:
                updater.accumulator.clear()
        return culprit


def end_group(updater: Updater) -> None:
    """Applies an epoch's short last group, which may not have had a trial."""
    if _attempt([updater], updater.apply_means) is not None:
        warn("The update for the epoch's last group of batches was not finite, so that group changed no weight.")
    updater.accumulator.clear()


def _attempt(updaters: list[Updater], update: Callable[[], object], keep: bool = True) -> Variable | None:
    """Undoes the update unless it is finite, and to be kept. Returns the first variable that was not finite."""

    def touched() -> list[Variable]:
        return unique(compat.tf_variable(variable) for updater in updaters for variable in updater.touched())

    stash = Stash([*touched(), *(variable for updater in updaters for variable in updater.shared_variables())])
    memento = compat.RulesMemento([rule for updater in updaters for rule in updater.rules()])
    with stash.adding_new():
        update()
    updated = touched()
    culprit = next(itertools.compress(updated, ~np.isfinite(probes(updated))), None)
    if culprit is not None or not keep:
        stash.put_back()
        memento.put_back()
    elif any(updater.was_resumed for updater in updaters):
        _warn_of_lost_state(updaters, memento)
    return culprit


def _warn_of_lost_state(updaters: list[Updater], memento: Memento) -> None:
    optimizers = [held for updater in updaters for held in compat.all_optimizers(updater.optimizer)]

    def is_saved(holder: Any, key: Any) -> bool:
        """As a hyperparameter, of which a twin has a copy."""
        value = vars(holder).get(key) if compat.is_keras_optimizer(holder) and key[0] != "_" else None
        return isinstance(value, (int, float)) and any(vars(optimizer).get(key) is value for optimizer in optimizers)

    if not all(is_saved(*change) for change in memento.changes()):
        warn(
            "The run goes on, but maybe not exactly as an uninterrupted one: the optimizer or a constraint keeps "
            "something in Python, which was not saved. Keep it in variables that its __init__ or build makes."
        )
        for updater in updaters:
            updater.was_resumed = False
