"""Runs the many steps of a dispatch at once, compiled as the plan says."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Tensor
from tftrain.data import batches
from tftrain.data.feed import MAX_CHUNK_BATCHES, Chunk, capacity
from tftrain.engine import graphs, guard, metrics, plan
from tftrain.engine.forward import Counters, Forward
from tftrain.engine.guard import Controls, GuardedStep
from tftrain.engine.learner import Learner
from tftrain.engine.stash import Stash
from tftrain.errors import warn

_XLA_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.InternalError)
_XLA_MODES = (plan.XLA_STEP, plan.XLA_LOOP)


class Dispatch(NamedTuple):
    """What to run of a chunk, and where the run stands."""

    steps: int
    epoch: int
    step: int
    position: int = 0
    rates: np.ndarray | None = None
    bad_in_a_row: int = 0
    patience: int = 1


class _Compiled(NamedTuple):
    loop: Callable[..., Any]
    suspects: Callable[[], list[str]]


class Runner:
    """The compiled form of `train_step` or of `val_step`."""

    def __init__(self, learner: Learner, training: bool, jit: bool | str) -> None:
        self._learner, self._training, self.jit = learner, training, jit
        self.seed: int | None = None
        replicas = learner.replicas
        if replicas.strategy and jit in (True, "eager"):
            raise ValueError(f"jit={jit!r} does not work under a strategy. Leave it at 'auto'.")
        self.plan = plan.Plan(f"jit={jit}, {replicas.device_type}, {'replicas' if replicas.strategy else 'alone'}")
        self.forward: Forward | None = None
        self._version: Any = None
        self._forwards: dict[Any, Forward] = {}
        self._loops: dict[Any, _Compiled] = {}
        self._outdated: list[Any] = []  # Compiled loops that a new trace may turn out to equal.
        self._group_ends: dict[Any, Any] = {}
        self._latest: _Compiled | None = None
        self._ready_for: Any = None
        self._mode = plan.GRAPH
        # What the user's code may need of a batch beyond its form: to read x.shape[0], or to be dense.
        self._needs_batch_size = self._needs_dense = False

    def keep_plan(self, earlier: plan.Plan) -> None:
        if earlier.decided_for == self.plan.decided_for:
            self.plan, self._ready_for = earlier, None

    def refresh(self) -> None:
        """Drop the traces if anything that they have read has changed: a traced function would not notice."""
        learner = self._learner
        if self.jit == "eager":
            version: Any = (
                learner.trainable(),
                learner.metrics,
                list(learner.updaters.values()),
                learner.rate.every_step,
            )
        else:
            version = learner.watcher.version()
        if (version, learner.accumulates) != self._version:
            self._version, self._ready_for = (version, learner.accumulates), None
            self._outdated = [compiled.loop for compiled in self._loops.values() if self.jit != "eager"]
            self._forwards, self._loops, self._group_ends = {}, {}, {}

    def prepare(self, chunk: Chunk, opens_pass: bool) -> bool:
        """Trace what this chunk needs. Returns whether its first dispatch will have to compile."""
        if (chunk.form, opens_pass) != self._ready_for:
            self.forward = self._trace(chunk)
            if self.plan.mode is None:
                graph, replicas = self.forward.graph, self._learner.replicas
                self.plan.mode, self.plan.reason = plan.choose(graph, chunk.form, replicas, self.jit, self._training)
            self._mode = self.plan.mode_for(chunk.form, opens_pass, forced=self.jit is True)
            if self._mode in _XLA_MODES and self.forward.needs_shapes_for_xla:
                self.forward = self._trace(chunk, xla=True)
            self._ready_for = chunk.form, opens_pass
        return self._loop_key(chunk, self.plan.careful) not in self._loops

    def run(self, chunk: Chunk, dispatch: Dispatch) -> tuple[np.ndarray, dict[str, float]]:
        """One record for each step that ran, which may be fewer than were asked for, and the metrics so far."""
        assert self.forward is not None
        in_python = self.forward.python_metrics
        if in_python and self._training:  # No graph can undo what they collect, so each step is looked at here.
            dispatch = dispatch._replace(steps=1)
        stash = Stash()
        stash.add_metrics(in_python.values() if self._training else ())
        records, results = self._run_or_fall_back(chunk, chunk.start, dispatch, self.plan.careful)
        if (records[:, guard.STATUS] == guard.SUSPECT).any():
            stash.put_back()
            records, results = self._decide(chunk, dispatch, records)
        if records[0, guard.STATUS] != guard.GOOD:
            stash.put_back()
            in_python = {}  # They may hold no row yet.
        return records, metrics.as_floats({**results, **metrics.results(in_python)})

    def end_group(self) -> None:
        """Apply what is left over from `accumulate` at the end of an epoch."""
        for updater in self._learner.updaters.values():
            if updater.accumulator.variables() and updater.accumulator.holds_any():
                if updater not in self._group_ends:
                    apply = updater.apply_accumulated
                    with self._learner.watcher.tracing():
                        traced = self.jit != "eager" and tf.function(apply, autograph=False).get_concrete_function()
                    self._group_ends[updater] = traced or apply
                with self._learner.replicas.reporting_lost_workers():
                    self._group_ends[updater]()

    def culprit(self, record: np.ndarray) -> str:
        assert self._latest is not None
        return self._latest.suspects()[int(record[guard.CULPRIT])]

    def _decide(self, chunk: Chunk, dispatch: Dispatch, records: np.ndarray) -> tuple[np.ndarray, dict[str, Any]]:
        """Run the step that was held back in its careful form. The steps after it have not run."""
        index = int(np.argmax(records[:, guard.STATUS] == guard.SUSPECT))
        good = np.flatnonzero(records[:index, guard.STATUS] == guard.GOOD)
        alone = dispatch._replace(
            steps=1,
            step=dispatch.step + index,
            position=dispatch.position + index,
            rates=None if dispatch.rates is None else dispatch.rates[index:],
            bad_in_a_row=int(index - 1 - good[-1] if len(good) else dispatch.bad_in_a_row + index),
        )
        record, results = self._run_or_fall_back(chunk, chunk.start + index, alone, careful=True)
        # What such a batch has left in the optimizer may overflow in any later step.
        self.plan.careful = bool(record[0, guard.STATUS] == guard.GOOD)
        return np.concatenate([records[:index], record]), results

    def _run_or_fall_back(self, chunk: Chunk, start: int, dispatch: Dispatch, careful: bool) -> tuple[Any, Any]:
        fresh = self._loop_key(chunk, careful) not in self._loops
        try:
            return self._run(chunk, start, dispatch, careful)
        except _XLA_ERRORS as error:
            self._loops.pop(self._loop_key(chunk, careful), None)
            if not fresh or self._mode not in _XLA_MODES or self.jit is True:
                raise
            reason = next((line for line in error.message.splitlines() if len(line) > 30), "")[:200]
        # XLA compiles before it runs, so nothing has changed yet.
        self.plan.mode = self._mode = plan.GRAPH
        self.plan.reason = "XLA could not compile the step"
        self.forward = self._trace(chunk)
        result = self._run(chunk, start, dispatch, careful)
        warn(f"XLA could not compile the step, so it runs as a plain graph. ({reason})")
        return result

    def _trace(self, chunk: Chunk, xla: bool = False) -> Forward:
        """If the user's code fails on the general form of the batch, it is tried on ever more particular ones."""
        has_sparse = any(isinstance(dtype, tf.SparseTensorSpec) for dtype in chunk.form.dtypes)
        needs = self._needs_batch_size, self._needs_dense
        tries = [needs, (True, needs[1])] if self.jit != "eager" else [needs]
        tries += [(size, True) for size, _ in tries if has_sparse]
        *trials, last = dict.fromkeys(tries)
        for self._needs_batch_size, self._needs_dense in trials:
            with contextlib.suppress(Exception):
                return self._traced(chunk, xla)
        self._needs_batch_size, self._needs_dense = last
        try:
            return self._traced(chunk, xla)
        except Exception:
            self._needs_batch_size, self._needs_dense = needs
            raise

    def _traced(self, chunk: Chunk, xla: bool) -> Forward:
        form, learner = chunk.form, self._learner
        shapes, varied = self.plan.shapes_for(form)
        if varied and self.jit == "auto" and self.plan.mode != plan.GRAPH:
            self.plan.mode, self.plan.reason = plan.GRAPH, "the shapes vary, and XLA would compile for each"
        if xla and self._mode == plan.XLA_LOOP:  # XLA nests loops only of fixed shapes.
            shapes = list(form.shapes)
        elif self._needs_batch_size:
            shapes = [shape and (now[0], *shape[1:]) for shape, now in zip(shapes, form.shapes, strict=True)]
        key = form.layout, form.dtypes, None if self.jit == "eager" else tuple(shapes), xla, self._needs_dense
        if key not in self._forwards:
            with (
                learner.watcher.tracing(),
                contextlib.nullcontext() if self.seed is None else compat.tf_seed(self.seed),
            ):
                learner.random_states()  # Keras 2's have to exist before they are traced.
                for updater in learner.updaters.values():
                    if updater.loss_scale.is_wrapped and not updater.groups and self._training:
                        weights = learner.weights()
                        learner.build_optimizer(updater, [weights[position] for position in learner.trainable()])
                self._forwards[key] = Forward(learner, self._training, chunk.batch(chunk.start), *key[2:])
        return self._forwards[key]

    def _loop_key(self, chunk: Chunk, careful: bool) -> Any:
        return self.forward, self._mode, careful, chunk.form.shapes if self._mode == plan.XLA_LOOP else None

    def _run(self, chunk: Chunk, start: int, dispatch: Dispatch, careful: bool) -> tuple[np.ndarray, dict[str, Any]]:
        key = self._loop_key(chunk, careful)
        if key not in self._loops:
            with self._learner.watcher.tracing():
                self._loops[key] = self._compile(chunk, careful)
        if self._mode == plan.XLA_LOOP:
            chunk.pad()
        stop, positions = start + dispatch.steps, dispatch.position + np.arange(1, dispatch.steps + 1)
        table = np.zeros((MAX_CHUNK_BATCHES, 3 + self._rates_a_step()), np.float32)
        table[start:stop, 0] = positions % self._learner.objective.accumulate == 0
        table[:, 1:3] = dispatch.bad_in_a_row, dispatch.patience
        table[start:stop, 3:] = 0 if dispatch.rates is None else dispatch.rates[: dispatch.steps]
        bounds = np.array([start, stop, chunk.form.samples], np.int32)
        counters = np.array([dispatch.epoch, dispatch.step - start * self._training], np.int64)
        self._latest = self._loops[key]
        with self._learner.replicas.reporting_lost_workers():
            records, results = self._latest.loop(chunk.leaves, *map(tf.constant, (bounds, counters, table)))
            return records.numpy()[start:stop], results

    def _rates_a_step(self) -> int:
        rate = self._learner.rate
        return len(rate.optimizers) if self._training and rate.every_step else 0

    def _compile(self, chunk: Chunk, careful: bool) -> _Compiled:
        forward, mode = self.forward, self._mode
        assert forward is not None
        guarded = GuardedStep(self._learner, forward, mode in _XLA_MODES, careful)
        step: Callable[..., Any] = guarded.__call__
        if mode == plan.XLA_STEP:
            step = tf.function(step, autograph=False, jit_compile=True)

        def loop(leaves: list[Any], bounds: Tensor, counters: Tensor, table: Tensor) -> tuple[Any, dict[str, Any]]:
            def body(index: Tensor, bad_in_a_row: Tensor, records: Tensor) -> tuple[Any, Any, Any]:
                batch = [tf.gather(leaf, index) if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves]
                ends_group, _, patience, *rates = tf.unstack(tf.gather(table, index))
                trained = first_step + tf.cast(index, tf.int64) if self._training else first_step
                controls = Controls(ends_group, bad_in_a_row, patience, rates)
                record, bad_in_a_row = step(batch, Counters(samples, epoch, trained), controls)
                return index + 1, bad_in_a_row, tf.tensor_scatter_nd_update(records, [[index]], [record])

            (start, stop, samples), (epoch, first_step) = tf.unstack(bounds), tf.unstack(counters)
            empty = tf.zeros([MAX_CHUNK_BATCHES, guard.VALUES + 2 * len(forward.columns)], tf.float64)
            records = tf.while_loop(lambda i, *_: i < stop, body, (start, table[0, 1], empty), parallel_iterations=1)[2]
            return records, metrics.results(forward.metrics)

        if mode == plan.EAGER:
            return _Compiled(loop, guarded.suspects)
        form = chunk.form
        specs = [
            tf.TensorSpec([None, *spec.shape], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec
            for spec in forward.specs
        ]
        if mode == plan.XLA_LOOP:
            pairs = zip(form.dtypes, form.shapes, strict=True)
            specs = [batches.with_shape(dtype, (capacity(form), *shape)) for dtype, shape in pairs]
        function = tf.function(loop, autograph=False, jit_compile=mode == plan.XLA_LOOP or None)
        bounds, table = tf.TensorSpec([3], tf.int32), tf.TensorSpec([MAX_CHUNK_BATCHES, 3 + self._rates_a_step()])
        traced = function.get_concrete_function(specs, bounds, tf.TensorSpec([2], tf.int64), table)
        signature = self._outdated and graphs.signature(traced)
        same = next((earlier for earlier in self._outdated if graphs.signature(earlier) == signature), traced)
        return _Compiled(same, guarded.suspects)
