"""One training step under the guard: no batch leaves a non-finite value behind, and a rejected one changes nothing.

To check an update, the step has to keep a copy of every weight and slot, and read them all again. It is spared that
where the update cannot overflow: with an ordinary optimizer, and gradients of an ordinary size. A batch with larger
ones is held back as SUSPECT, for the careful form of the step to decide.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Gradient, Optimizer, Tensor, Variable
from tftrain.engine.conditional import Branches, Choices, EarlyChoices
from tftrain.engine.forward import Counters, Forward
from tftrain.engine.learner import Learner, unique
from tftrain.engine.outputs import probe
from tftrain.engine.updates import Updater, current_rate, gradient_norm, half_squared

# The columns of a step's record. The logged values follow them, and then what each is a mean over.
STATUS, CULPRIT, RATE, NORM, VALUES = range(5)
GOOD, BAD, NOT_RUN, SUSPECT, OUT_OF_RANGE = map(float, range(5))

# Within these bounds no update adds 1e31 to anything, and less than that cannot make a finite float32 infinite.
_ORDINARY_OPTIMIZERS = ("SGD", "Adam", "AdamW", "RMSprop", "Adagrad")
MAX_SQUARED_NORM, _MAX_RATE, _MIN_EPSILON = 1e20, 1e3, 1e-12


class Tally(NamedTuple):
    """What one step leaves for the next."""

    bad_in_a_row: Any
    in_group: Any  # The good batches that `accumulate` has collected since its last update.


class Controls(NamedTuple):
    """What the loop tells one step. They are floats, which a GPU can use without waiting for the host."""

    tally: Tally
    group_size: Any
    patience: Any  # After this many bad batches in a row, the dispatch's other steps do nothing.
    rates: Sequence[Any]  # Of a per-step schedule.


class GuardedStep:
    def __init__(self, learner: Learner, forward: Forward, xla: bool, careful: bool) -> None:
        self._learner, self._forward, self._xla = learner, forward, xla
        self._updaters = unique(updater for updater, _, _ in forward.updates)
        self._careful = careful or not all(map(_is_ordinary, self._updaters))
        members = [m for updater in self._updaters for group in updater.groups for m in compat.members(group[0])]
        self._how = Branches() if not xla else Choices() if self._careful else EarlyChoices(members)
        self._updated = unique(map(compat.tf_variable, self._touched())) if self._careful else []
        # A metric may be NaN for a sound batch, and a running minimum may begin at infinity.
        metrics = set() if forward.own_step else {id(c) for v in learner.metric_variables() for c in compat.copies(v)}
        self._checked = [v for v in forward.written if id(v) not in metrics and v.dtype.is_floating and _is_finite(v)]

    def suspects(self) -> list[str]:
        """What each value of the CULPRIT column stands for."""
        names = [compat.variable_name(v) for _, variables, _ in self._forward.updates for v in variables]
        named = {id(compat.tf_variable(v)): v for v in (*self._learner.weights(), *self._touched())}
        changed = [compat.variable_name(named.get(id(v), v)) for v in (*self._checked, *self._updated)]
        return self._forward.probed + [f"the gradient of {n}" for n in names] + [f"the update of {n}" for n in changed]

    def __call__(self, leaves: Sequence[Any], counters: Counters, controls: Controls) -> tuple[Any, Tally, Any]:
        """The step's record, the new tally, and the predictions if they are kept."""
        forward, (bad_in_a_row, in_group) = self._forward, controls.tally
        if not forward.training:
            result = forward(leaves, counters)
            return _record(result, GOOD, 0, 0), controls.tally, result["kept"]
        alive = bad_in_a_row < controls.patience
        rate = self._set_rates(controls.rates, alive)
        before = [variable.read_value() for variable in forward.written]
        result = forward(leaves, counters)

        gradients = self._learner.replicas.first(result["gradients"])
        size_of = {id(gradient): self._size(gradient) for group in gradients for gradient in group}
        sizes = [tf.stack([size_of[id(gradient)] for gradient in group]) for group in gradients]
        result["norm"] = self._norm(gradients, size_of, result["norm"])
        sound = [tf.reduce_all(tf.math.is_finite(group)) for group in sizes]
        written = probes(self._checked)
        good = alive & tf.math.is_finite(result["probes"][forward.outputs]) & tf.reduce_all(tf.math.is_finite(written))
        in_range = tf.reduce_all(result["in_range"])
        good, suspect = self._judge(good & in_range, sizes, sound)
        updated = probes([])
        if self._careful:
            good, updated = self._try_update(result, good, sound, in_group + 1 >= controls.group_size)
        else:
            self._update(result, good, sound)
        self._how.undo(good, forward.written, before)

        bad_in_a_row = tf.where(suspect | ~in_range, controls.patience, tf.where(good, 0.0, bad_in_a_row + 1))
        for updater in self._updaters:
            updater.loss_scale.adjust(good, self._all_sound(updater, sound))
        if self._learner.accumulates:
            in_group = self._end_group_if_full(in_group + tf.cast(good, tf.float32), controls.group_size)
        status = tf.where(good, GOOD, tf.where(suspect, SUSPECT, tf.where(alive, BAD, NOT_RUN)))
        finite = tf.math.is_finite(tf.concat([tf.cast(result["probes"], tf.float32), *sizes, written, updated], 0))
        return _record(result, status, _first_false(finite), rate, alive), Tally(bad_in_a_row, in_group), []

    def _set_rates(self, rates: Sequence[Any], alive: Tensor) -> Any:
        """Returns the run's rate."""
        optimizers = self._learner.rate.optimizers
        for optimizer, rate in zip(optimizers, rates, strict=False):
            compat.write(compat.rate_source(optimizer), tf.where(alive, rate, current_rate(optimizer)))
        return current_rate(optimizers[0]) if optimizers else tf.constant(float("nan"))

    def _size(self, gradient: Gradient) -> Any:
        """Finite if the gradient is. The sum of squares, which costs the same, also tells whether it is large."""
        return probe(gradient) if self._careful else half_squared(gradient)

    def _norm(self, gradients: list[list[Any]], size_of: dict[int, Tensor], within_step: Tensor) -> Tensor:
        """Of the main optimizer's gradient. The step itself has that of an update which it has applied."""
        main, groups = self._learner.updaters.get(""), zip(gradients, self._forward.updates, strict=True)
        pairs = [
            pair for group, (updater, own, _) in groups if updater is main for pair in zip(group, own, strict=True)
        ]
        if main is None or not pairs:
            return within_step
        # Merging only the rows that occur is cheaper, but makes a GPU wait for the host.
        dense = self._xla or (main.updates_every_row and self._learner.replicas.device_type != "CPU")
        return gradient_norm(pairs, dense, {} if self._careful else size_of)

    def _judge(self, good: Tensor, sizes: list[Any], sound: list[Any]) -> tuple[Any, Any]:
        """Whether the gradients leave the batch good, and whether they make it a suspect."""
        doubtful = tf.constant(False)
        for (updater, _, _), size, is_sound in zip(self._forward.updates, sizes, sound, strict=True):
            overflowed = ~is_sound & updater.loss_scale.may_overflow()
            if self._careful:
                good &= is_sound | overflowed
            else:
                total = tf.reduce_sum(size)
                good &= ~tf.math.is_nan(total) | overflowed
                doubtful |= ~overflowed & ~((total < MAX_SQUARED_NORM) & _has_ordinary_rates(updater))
        return good & ~doubtful, good & doubtful

    def _update(self, result: dict[str, Any], good: Tensor, sound: list[Any]) -> None:
        updates, counted = zip(self._forward.updates, result["gradients"], result["counts"], strict=True), set()
        for place, ((updater, variables, slot), gradients, count) in enumerate(updates):
            # Each further condition is a further wait for a GPU.
            passes = good & self._all_sound(updater, sound) if updater.loss_scale.variables else good
            if place in result["when"]:
                passes &= result["when"][place]
            if self._learner.accumulates:
                sums, again = updater.accumulator, (updater, slot) in counted
                self._when(passes, sums.variables(), sums.add, slot, gradients, variables, count, again)
                counted.add((updater, slot))
            else:
                self._when(passes, updater.touched(), updater.apply, gradients, variables, self._xla)

    def _all_sound(self, updater: Updater, sound: list[Tensor]) -> Tensor:
        """An overflow in one part of a loss leaves all of it out."""
        return tf.reduce_all([s for u, s in zip(self._forward.updates, sound, strict=True) if u[0] is updater])

    def _try_update(self, result: dict[str, Any], good: Tensor, sound: list[Any], ends_group: Tensor) -> Any:
        """Update, look at the result, and undo it unless it is finite. Returns the verdict and the probes."""
        sums = [compat.tf_variable(v) for updater in self._updaters for v in updater.accumulator.variables()]
        before, sums_before = ([v.read_value() for v in group] for group in (self._updated, sums))
        self._update(result, good, sound)
        for updater in self._updaters if self._learner.accumulates else ():
            # A trial: a sum that could not be applied would spoil its whole group, and the blame would come late.
            self._when(good & updater.accumulator.holds_any(), updater.touched(), updater.apply_means)
        probed = probes(self._updated)
        good &= tf.reduce_all(tf.math.is_finite(probed))
        self._how.undo(good & (not self._learner.accumulates), self._updated, before)
        self._how.undo(good, sums, sums_before)
        return good, probed

    def _end_group_if_full(self, in_group: Tensor, size: Tensor) -> Tensor:
        """Returns the number of batches in the group that is open afterwards."""
        is_full = in_group >= size
        for updater in self._updaters:
            touched = [*updater.touched(), *updater.accumulator.variables()]
            self._when(is_full & updater.accumulator.holds_any(), touched, updater.apply_accumulated)
        return tf.where(is_full, 0.0, in_group)

    def _touched(self) -> list[Any]:
        return [variable for updater in self._updaters for variable in updater.touched()]

    def _when(self, condition: Tensor, touched: Sequence[Variable], change: Callable[..., None], *args: Any) -> None:
        """Make a change to the `touched` variables if `condition` holds."""
        self._how.change(condition, touched, lambda: change(*args))


def _record(result: dict[str, Any], status: Any, culprit: Any, rate: Any, alive: Any = True) -> Any:
    if result["in_range"].shape[0]:
        is_outside = alive & ~tf.reduce_all(result["in_range"])
        status = tf.where(is_outside, OUT_OF_RANGE, status)
        culprit = tf.where(is_outside, _first_false(result["in_range"]), tf.cast(culprit, tf.int64))
    return tf.concat(
        [tf.stack([tf.cast(v, tf.float64) for v in (status, culprit, rate, result["norm"])]), result["values"]], 0
    )


def _first_false(flags: Tensor) -> Any:
    return tf.argmin(tf.cast(flags, tf.float32))


def probes(variables: Sequence[Variable]) -> Any:
    return tf.stack([probe(compat.copies(v)[0].read_value()) for v in variables]) if variables else tf.zeros([0])


def _is_finite(variable: Variable) -> bool:
    return bool(np.isfinite(probe(variable.read_value())))


def _is_ordinary(updater: Updater) -> bool:
    def is_plain(optimizer: Optimizer) -> bool:
        decays = [getattr(optimizer, name, 0) for name in ("momentum", "beta_1", "beta_2", "rho")]
        numbers = [*decays, getattr(optimizer, "epsilon", 1), _weight_decay(optimizer)]
        if not all(isinstance(n, (int, float)) or compat.is_variable(n) for n in numbers):
            return False
        *decays, epsilon, weight_decay = (float(compat.read(n) if compat.is_variable(n) else n) for n in numbers)
        is_known = compat.is_stock(type(optimizer)) and type(optimizer).__name__ in _ORDINARY_OPTIMIZERS
        in_range = all(0 <= decay < 1 for decay in decays) and epsilon >= _MIN_EPSILON and weight_decay >= 0
        return is_known and in_range and not getattr(optimizer, "centered", False)

    def is_free(variable: Variable) -> bool:
        return variable.constraint is None and compat.tf_variable(variable).dtype in (tf.float32, tf.float64)

    return all(map(is_plain, compat.members(updater.optimizer))) and all(map(is_free, updater.trained))


def _has_ordinary_rates(updater: Updater) -> Any:
    """A weight decay of more than the weight itself would let it grow without bound."""
    members = compat.members(updater.optimizer)
    decays = [tf.cast(_weight_decay(member), tf.float32) for member in members]
    rates = [tf.abs(current_rate(member)) * max([1.0, *updater.factors.values()]) for member in members]
    return tf.reduce_all([(rate < _MAX_RATE) & (rate * decay <= 1) for rate, decay in zip(rates, decays, strict=True)])


def _weight_decay(optimizer: Optimizer) -> Any:
    return 0.0 if getattr(optimizer, "weight_decay", None) is None else optimizer.weight_decay
