"""The loop over a dispatch's steps, as one compiled function.

On a GPU, nothing within it may cross to or from the host, because each copy waits for all the work before it. So the
index stays an int32, which TensorFlow keeps on the host, and all that a step reads is on the device before the loop.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Tensor
from tftrain.data import batches
from tftrain.data.feed import MAX_CHUNK_BATCHES, Chunk, capacity
from tftrain.engine import guard, metrics, plan
from tftrain.engine.eager_guard import EagerGuardedStep
from tftrain.engine.forward import Counters, Forward
from tftrain.engine.guard import Controls, GuardedStep, Tally
from tftrain.engine.learner import Learner

_RATES = 4  # The first column of the table that has one. Before it stand the other `Controls`.


class Dispatch(NamedTuple):
    """What to run of a chunk, and where the run stands."""

    steps: int
    epoch: int
    step: int
    good_batches: int = 0  # Of the epoch so far. `accumulate` makes its groups of these alone.
    rates: np.ndarray | None = None
    bad_in_a_row: int = 0
    patience: int = 1


class StepLoop:
    def __init__(self, learner: Learner, forward: Forward, form: batches.Form, mode: str, careful: bool) -> None:
        self._learner, self._forward, self._mode = learner, forward, mode
        guarded = EagerGuardedStep if mode == plan.EAGER else GuardedStep
        self.guarded = guarded(learner, forward, mode in plan.XLA_MODES, careful)
        self._columns = _RATES + len(learner.rate.optimizers) * (forward.training and learner.rate.every_step)
        self._by_update = forward.training and learner.rate.of_updates is not None  # Its factors are a last column.
        self._columns += self._by_update
        self.kept: list[Any] = []
        self.function: Any = self._loop if mode == plan.EAGER else self._traced(form)

    def __call__(self, chunk: Chunk, start: int, dispatch: Dispatch) -> tuple[np.ndarray, dict[str, Any]]:
        """A record for each step, and the results of the metrics."""
        if self._mode == plan.XLA_LOOP:
            chunk.pad()
        stop, group_size = start + dispatch.steps, self._learner.objective.accumulate
        in_group = dispatch.good_batches % group_size
        table = np.zeros((MAX_CHUNK_BATCHES, self._columns), np.float32)
        table[:, :_RATES] = dispatch.bad_in_a_row, in_group, group_size, dispatch.patience
        if dispatch.rates is not None:
            table[start:stop, _RATES : _RATES + dispatch.rates.shape[1]] = dispatch.rates[: dispatch.steps]
        updates = 0
        if self._by_update:
            most_groups = (in_group + dispatch.steps - 1) // group_size  # That end before the last step.
            updates, factors = self._learner.rate.for_updates(most_groups * self._forward.most_updates())
            table[: len(factors), -1] = factors
        bounds = np.array([start, stop, chunk.form.samples], np.int32)
        counters = np.array([dispatch.epoch, dispatch.step, updates], np.int64)
        with self._learner.replicas.reporting_lost_workers():
            records, results, self.kept = self.function(chunk.leaves, *map(tf.constant, (bounds, counters, table)))
            return records.numpy()[: dispatch.steps], results

    def _traced(self, form: batches.Form) -> Any:
        specs = [
            tf.TensorSpec([None, *spec.shape], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec
            for spec in self._forward.specs
        ]
        if self._mode == plan.XLA_LOOP:
            pairs = zip(form.dtypes, form.shapes, strict=True)
            specs = [batches.with_shape(dtype, (capacity(form), *shape)) for dtype, shape in pairs]
        function = tf.function(self._loop, autograph=False, jit_compile=self._mode == plan.XLA_LOOP or None)
        bounds, table = tf.TensorSpec([3], tf.int32), tf.TensorSpec([MAX_CHUNK_BATCHES, self._columns])
        return function.get_concrete_function(specs, bounds, tf.TensorSpec([3], tf.int64), table)

    def _loop(self, leaves: list[Any], bounds: Tensor, counters: Tensor, table: Tensor) -> tuple[Any, ...]:
        (start, stop, samples), (epoch, first_step, first_update) = tf.unstack(bounds), tf.unstack(counters)
        step: Callable[..., Any] = self._step
        if self._mode == plan.XLA_STEP:
            step, (samples, *leaves) = _under_xla(step, [samples, *leaves])
        elif self._learner.replicas.device_type == "GPU":
            # An int32 argument belongs to the CPU, which would have to run a loop of its own in step with the GPU's.
            with tf.device(self._learner.replicas.device):
                leaves = [tf.identity(leaf) if _is_int32(leaf) else leaf for leaf in leaves]

        by_update = table[:, -1] if self._by_update else None
        first_tally = Tally(table[0, 0], table[0, 1])

        def step_at(index: Tensor, trained: Tensor, tally: Tally) -> Any:
            batch, row = [leaf[index] if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves], table[index]
            if by_update is not None:
                factor = tf.gather(by_update, compat.updates_done(self._learner.rate.optimizers[0]) - first_update)
                row = tf.concat([row[:_RATES], row[_RATES:-1] * factor], 0)
            return step([samples, *batch], epoch, trained, tally, row)

        def body(index: Tensor, trained: Tensor, tally: Tally, records: Any) -> tuple[Any, ...]:
            record, trained, tally, _ = step_at(index, trained, tally)
            return index + 1, trained, tally, records.write(index - start, record)

        if self._forward.keeps_predictions:  # They may be of any shape, so they leave after each step.
            record, *_, kept = step_at(start, first_step, first_tally)
            return record[None], metrics.results(self._forward.metrics), kept
        rows = MAX_CHUNK_BATCHES if self._mode == plan.XLA_LOOP else stop - start
        empty = tf.TensorArray(tf.float64, rows, element_shape=[guard.VALUES + 2 * len(self._forward.columns)])
        first = start, first_step, first_tally, empty
        records = tf.while_loop(lambda index, *_: index < stop, body, first, parallel_iterations=1)[-1]
        return records.stack(), metrics.results(self._forward.metrics), []

    def _step(self, given: list[Any], epoch: Tensor, trained: Tensor, tally: Tally, row: Tensor) -> Any:
        (samples, *batch), (_, _, group_size, patience, *rates) = given, tf.unstack(row)
        controls = Controls(tally, group_size, patience, rates)
        record, tally, kept = self.guarded(batch, Counters(samples, epoch, trained), controls)
        return record, trained + int(self._forward.training), tally, kept


def _is_int32(value: object) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype == tf.int32


def _under_xla(step: Callable[..., Any], values: list[Any]) -> tuple[Callable[..., Any], list[Any]]:
    """The step compiled, and its `values` as it takes them: an int32 reaches the device only as an int64."""
    narrow = list(map(_is_int32, values))

    def cast(given: list[Any], dtype: tf.DType) -> list[Any]:
        return [tf.cast(value, dtype) if is_narrow else value for value, is_narrow in zip(given, narrow, strict=True)]

    compiled = tf.function(lambda given, *rest: step(cast(given, tf.int32), *rest), autograph=False, jit_compile=True)
    return compiled, cast(values, tf.int64)
