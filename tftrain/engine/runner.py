"""Runs many steps in one call from Python, compiled as the plan says."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.data import batches
from tftrain.data.feed import MAX_CHUNK_BATCHES, Chunk, capacity
from tftrain.engine import guard, plan
from tftrain.engine.forward import Forward
from tftrain.engine.guard import GuardedStep, Orders
from tftrain.engine.metrics import as_floats
from tftrain.engine.setup import Setup
from tftrain.errors import warn

_XLA_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.InternalError)


class Call(NamedTuple):
    """What to run of a chunk."""

    steps: int
    position: int = 0
    rates: Sequence[float] = ()
    bad_in_a_row: int = 0
    patience: int = 1


class Runner:
    """The compiled form of `train_step` or of `val_step`."""

    def __init__(self, setup: Setup, training: bool, jit: Any, accumulate: int = 1) -> None:
        self._setup, self._training, self._jit, self._accumulate = setup, training, jit, accumulate
        replicas = setup.replicas
        self.plan = plan.Plan(f"jit={jit}, {replicas.device_type}, {'replicas' if replicas.strategy else 'alone'}")
        self.sets_rate = False
        self.seed: int | None = None
        self.forward: Forward | None = None
        self._frozen: Any = None
        self._forwards: dict[Any, Forward] = {}
        self._loops: dict[Any, Any] = {}
        self._ready_for: Any = None
        self._mode = plan.GRAPH
        self._needs_batch_size = False

    def keep_plan(self, earlier: plan.Plan) -> None:
        if earlier.decided_for == self.plan.decided_for:
            self.plan, self._ready_for = earlier, None

    def refresh(self) -> None:
        """Drop the traces if what is trainable has changed: a traced function would not notice."""
        frozen = [layer.trainable for layer in self._setup.layers()], self._setup.trainable(), self.sets_rate
        if frozen != self._frozen:
            self._frozen, self._ready_for = frozen, None
            self._forwards.clear()
            self._loops.clear()

    def prepare(self, chunk: Chunk, opens_pass: bool) -> bool:
        """Trace what this chunk needs. Returns whether its first call will have to compile."""
        if (chunk.form, opens_pass) != self._ready_for:
            self.forward = self._trace(chunk)
            if self.plan.mode is None:
                self.plan.mode, self.plan.reason = plan.choose(
                    self.forward.graph, chunk.form, self._setup.replicas, self._jit, self._training
                )
            self._mode = self.plan.mode_for(chunk.form, opens_pass, forced=self._jit is True)
            if self._mode in (plan.XLA_STEP, plan.XLA_LOOP) and self.forward.has_loops:
                self.forward = self._trace(chunk, xla=True)
            self._ready_for = chunk.form, opens_pass
        return self._loop_key(chunk) not in self._loops

    def run(self, chunk: Chunk, call: Call) -> tuple[np.ndarray, dict[str, float]]:
        """One record a step, and the metrics so far."""
        fresh = self._loop_key(chunk) not in self._loops
        try:
            return self._run(chunk, call)
        except _XLA_ERRORS as error:
            self._loops.pop(self._loop_key(chunk), None)
            if not fresh or self._mode not in (plan.XLA_STEP, plan.XLA_LOOP) or self._jit is True:
                raise
            reason = next((line for line in error.message.splitlines() if len(line) > 30), "")[:200]
        # XLA compiles before it runs, so nothing has changed yet.
        self.plan.mode = self._mode = plan.GRAPH
        self.plan.reason = "XLA could not compile the step"
        self.forward = self._trace(chunk)
        result = self._run(chunk, call)
        warn(f"XLA could not compile the step, so it runs as a plain graph. ({reason})")
        return result

    def end_group(self) -> None:
        """Apply what is left over from `accumulate` at the end of an epoch."""
        for updater in self._setup.updaters.values():
            if updater.mass is not None and compat.read(updater.mass) > 0:
                if updater not in self._loops:
                    apply = updater.apply_accumulated
                    self._loops[updater] = apply if self._jit == "eager" else tf.function(apply, autograph=False)
                with self._setup.replicas.reporting_lost_workers():
                    self._loops[updater]()

    def culprit(self, record: np.ndarray) -> str:
        return self._step(xla=False).suspects()[int(record[guard.CULPRIT])]

    def _trace(self, chunk: Chunk, xla: bool = False) -> Forward:
        form = chunk.form
        shapes, varied = self.plan.shapes_for(form)
        if varied and self._jit == "auto" and self.plan.mode != plan.GRAPH:
            self.plan.mode, self.plan.reason = plan.GRAPH, "the shapes vary, and XLA would compile for each"
        if xla and self._mode == plan.XLA_LOOP:  # XLA nests loops only of fixed shapes.
            shapes = list(form.shapes)
        elif self._needs_batch_size:
            shapes = [shape and (now[0], *shape[1:]) for shape, now in zip(shapes, form.shapes, strict=True)]
        key = form.layout, form.dtypes, None if self._jit == "eager" else tuple(shapes), xla
        if key not in self._forwards:
            self._setup.random_states()  # Keras 2's have to exist before they are traced.
            for updater in self._setup.updaters.values():
                if updater.scales_loss and not updater.groups and self._training:
                    weights = self._setup.weights()
                    self._setup.cover(updater, [weights[position] for position in self._setup.trainable()])
            try:
                with contextlib.nullcontext() if self.seed is None else compat.tf_seed(self.seed):
                    self._forwards[key] = Forward(self._setup, self._training, chunk.batch(chunk.start), *key[2:])
            except (TypeError, ValueError) as error:
                if self._needs_batch_size or self._jit == "eager" or "None" not in str(error):
                    raise
                self._needs_batch_size = True  # The user's code reads x.shape[0].
        return self._forwards.get(key) or self._trace(chunk, xla)

    def _loop_key(self, chunk: Chunk) -> Any:
        return self.forward, self._mode, chunk.form.shapes if self._mode == plan.XLA_LOOP else None

    def _run(self, chunk: Chunk, call: Call) -> tuple[np.ndarray, dict[str, float]]:
        key = self._loop_key(chunk)
        if key not in self._loops:
            self._loops[key] = self._compile(chunk)
        if self._mode == plan.XLA_LOOP:
            chunk.pad()
        start, stop = chunk.start, chunk.start + call.steps
        table = np.zeros((MAX_CHUNK_BATCHES, 4), np.float32)
        table[start:stop, 0] = call.rates or 0
        table[start:stop, 1] = np.arange(call.position + 1, call.position + call.steps + 1) % self._accumulate == 0
        table[:, 2:] = call.bad_in_a_row, call.patience
        bounds = np.array([start, stop, chunk.form.samples], np.int32)
        with self._setup.replicas.reporting_lost_workers():
            records, results = self._loops[key](chunk.leaves, tf.constant(bounds), tf.constant(table))
            return records.numpy()[start:stop], as_floats(results)

    def _step(self, xla: bool) -> GuardedStep:
        assert self.forward is not None
        return GuardedStep(self._setup, self.forward, self._accumulate > 1, self.sets_rate, xla)

    def _compile(self, chunk: Chunk) -> Callable[..., Any]:
        assert self.forward is not None
        mode, results, width = self._mode, self.forward.results, guard.VALUES + len(self.forward.names)
        step: Callable[..., Any] = self._step(xla=mode in (plan.XLA_STEP, plan.XLA_LOOP)).__call__
        if mode == plan.XLA_STEP:
            step = tf.function(step, autograph=False, jit_compile=True)

        def loop(leaves: list[Any], bounds: Any, table: Any) -> tuple[Any, dict[str, Any]]:
            def body(index: Any, bad_in_a_row: Any, records: Any) -> tuple[Any, Any, Any]:
                batch = [tf.gather(leaf, index) if isinstance(leaf, tf.Tensor) else leaf for leaf in leaves]
                rate, ends_group, _, patience = tf.unstack(tf.gather(table, index))
                record, bad_in_a_row = step(batch, bounds[2], Orders(rate, ends_group, bad_in_a_row, patience))
                return index + 1, bad_in_a_row, tf.tensor_scatter_nd_update(records, [[index]], [record])

            first = bounds[0], table[0, 2], tf.zeros([MAX_CHUNK_BATCHES, width], tf.float64)
            records = tf.while_loop(lambda index, *_: index < bounds[1], body, first, parallel_iterations=1)[2]
            return records, results()

        if mode == plan.EAGER:
            return loop
        form = chunk.form
        specs = [
            tf.TensorSpec([None, *spec.shape], spec.dtype) if isinstance(spec, tf.TensorSpec) else spec
            for spec in self.forward.specs
        ]
        if mode == plan.XLA_LOOP:
            pairs = zip(form.dtypes, form.shapes, strict=True)
            specs = [batches.with_shape(dtype, (capacity(form), *shape)) for dtype, shape in pairs]
        compiled = tf.function(loop, autograph=False, jit_compile=mode == plan.XLA_LOOP or None)
        table = tf.TensorSpec([MAX_CHUNK_BATCHES, 4])
        return compiled.get_concrete_function(specs, tf.TensorSpec([3], tf.int32), table)
