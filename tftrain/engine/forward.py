"""Traces a step up to its gradients, once, and finds out what it logs and which variables it changes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.arguments import describe
from tftrain.compat import keras
from tftrain.data import batches
from tftrain.data.batches import Batch
from tftrain.data.pipelines import draws_without_state, operations
from tftrain.engine import outputs, steps
from tftrain.engine.setup import Setup
from tftrain.engine.updates import Updater
from tftrain.errors import warn

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}


class Forward:
    """Calling it gives the logged values, the gradients summed over the replicas, and finiteness probes.

    It changes no trainable weight, unless the model has a `train_step` of its own.
    """

    def __init__(
        self, setup: Setup, training: bool, batch: Batch, shapes: Sequence[batches.Shape] | None, xla: bool = False
    ) -> None:
        """Traces for `shapes`; without them it stays eager, and runs `batch` once to no effect."""
        self._setup, self.training, self._layout = setup, training, batch.form.layout
        self.own_step = setup.uses_models_step(training)
        self.names: list[str] = []
        self.updates: list[tuple[Updater, list[Any]]] = []
        self.probed: list[str] = []  # What each probe looks at, outputs first.
        self.outputs = 0
        self.without_gradient: list[str] = []
        self._handed_variables: list[tuple[Updater, list[Any]]] = []
        self._logged: dict[str, Any] = {}
        self.graph: Any = None
        self._function: Any = self._run
        if shapes is None:
            self.written = self._dry_run(batch)
        else:
            self.specs = [batches.with_shape(*pair) for pair in zip(batch.form.dtypes, shapes, strict=True)]
            # XLA needs bounds for a recurrent layer's loop. Only Keras 3 with fixed shapes has them unasked.
            bounded = compat.KERAS_3 and all(None not in shape for shape in shapes)
            traced = tf.function(self._run, autograph=False, jit_compile=(xla and not bounded) or None)
            self._function = traced.get_concrete_function(self.specs, tf.TensorSpec([], tf.int32))
            self.graph = self._function.graph
            # Older optimizers use bare handles, so the function does not list their variables.
            used = [*self._function.variables, *self._own_optimizer_variables()]
            self.written = _written_variables(self.graph, used, [] if self.own_step else setup.weights())
        self.running = self._running_values()
        self._logged.clear()
        for updater, variables in self._handed_variables:
            setup.cover(updater, variables)
            updater.trained = _unique_variables(self.updates, updater)
        if self.own_step and training and "" in setup.updaters:
            setup.cover(setup.updaters[""], [])
        if self.without_gradient:
            warn(f"These weights get no gradient, and will not change: {', '.join(self.without_gradient)}.")

    def __call__(self, leaves: Sequence[Any], samples: Any) -> dict[str, Any]:
        return self._function(list(leaves), samples)

    @functools.cached_property
    def has_loops(self) -> bool:
        return any("While" in node.op for node in operations(self.graph))

    def unsaveable_randomness(self) -> str | None:
        """Why a resumed run would draw other random numbers in the step, and the remedy."""
        for node in operations(self.graph) if self.graph else ():
            if draws_without_state(node):
                return (
                    f"the step calls {node.op} through tf.random, whose position cannot be saved. Draw from a "
                    "keras.random.SeedGenerator or a tf.random.Generator that the model holds"
                )
        return None

    def results(self) -> dict[str, Any]:
        """The metrics so far. A model's own step returns what it wants logged."""
        return {} if self.own_step else self._setup.metrics.results(self.written)

    def _run(self, leaves: list[Any], samples: Any) -> dict[str, Any]:
        setup, replicas = self._setup, self._setup.replicas
        seeds = setup.random_states() if replicas.count > 1 else []
        statistics = self._batch_statistics()
        compat.shift_seeds(seeds, replicas.ids, +1)
        result = replicas.run(lambda: self._on_replica(leaves, samples, statistics))
        compat.shift_seeds(seeds, replicas.ids, -1)
        for variable, mean in zip(statistics, replicas.first(result.pop("statistics")), strict=True):
            compat.write(variable, mean)
        # Metrics see the whole batch, so that those that do not add up match one device too.
        for given in result.pop("for_metrics"):
            joined = tf.nest.map_structure(lambda v: v if v is None else replicas.join(v, samples), given)
            setup.metrics.update(*joined)
        gradients = result.pop("gradients")
        return {**replicas.first(result), "gradients": gradients}

    def _on_replica(self, leaves: list[Any], samples: Any, statistics: list[Any]) -> dict[str, Any]:
        setup = self._setup
        leaves, shard = setup.replicas.split(leaves, samples)
        handed = steps.current.handed = steps.Handed(shard, self.training)
        try:
            returned = self._call_step(*batches.rebuild(self._layout, iter(leaves)))
        finally:
            steps.current.handed = None
        logs = self._checked_logs({**returned, **handed.parts}, handed)
        gradients = self._note_updates(handed.updates)
        named = {} if handed.prediction is None else outputs.named_outputs(setup.model, handed.prediction)
        probes = {f"the model's output {name!r}": value for name, value in named.items()}
        self.outputs = len(probes)
        probes["the loss"] = [
            *handed.losses,
            *(v for name, v in logs.items() if name == "loss" or self.own_step),
        ]
        self.probed = list(probes)
        dtype = "float64" if setup.float_dtype() == "float64" else "float32"
        means = [shard.weigh(tf.reduce_mean(tf.cast(value, dtype))) for value in logs.values()]
        numbers = tf.stack([*means, *(tf.cast(probe(value), dtype) for value in probes.values())])
        local_statistics = [shard.weigh(tf.identity(compat.tf_variable(v))) for v in statistics]
        numbers, gradients, local_statistics = shard.total((numbers, gradients, local_statistics))
        by_loss = handed.mass is not None and not any(map(setup.overridden, ("train_step", "compute_loss")))
        return {
            "values": tf.cast(numbers[: len(means)], tf.float64),
            "probes": numbers[len(means) :],
            "gradients": gradients,
            "mass": tf.cast(handed.mass if by_loss else samples, tf.float32),
            "statistics": local_statistics,
            "for_metrics": handed.for_metrics if setup.metrics.wanted else [],
        }

    def _call_step(self, x: Any, y: Any, sample_weight: Any) -> Mapping[str, Any]:
        setup = self._setup
        name = "train_step" if self.training else "val_step"
        if self.own_step:
            step = setup.model.train_step if self.training else setup.model.test_step
            returned = compat.autograph(step)(keras.utils.pack_x_y_sample_weight(x, y, sample_weight))
        else:
            returned = compat.autograph(getattr(setup.steps, name))(x, y, sample_weight)
        if tf.is_tensor(returned):
            return {"loss": returned}
        if not isinstance(returned, Mapping) or not returned:
            raise TypeError(f"{name} must return a dict of the values to log; it returned {describe(returned)}.")
        nested = [value if isinstance(value, Mapping) else {key: value} for key, value in returned.items()]
        return {key: value for values in nested for key, value in values.items()}

    def _checked_logs(self, logs: dict[str, Any], handed: steps.Handed) -> dict[str, Any]:
        for name, value in logs.items():
            if not isinstance(name, str) or name == "learning_rate" or tf.nest.is_nested(value):
                raise ValueError(f"A step cannot log {name!r}: it needs a free name, and a tensor as its value.")
        if self._setup.metrics.wanted and not handed.for_metrics and not self.own_step:
            raise ValueError(
                "metrics= is given, but the step does not feed them. Call self.update_metrics(y, prediction) "
                "in your train_step and val_step."
            )
        self.names = sorted(logs, key=lambda name: name != "loss")
        self._logged = {name: logs[name] for name in self.names}
        return dict(self._logged)

    def _running_values(self) -> set[str]:
        """The logged values that are a metric's result already, and must not be averaged again."""
        handles = {id(c.handle) for variable in self._setup.metric_variables() for c in compat.copies(variable)}
        if self.graph is None:
            return set(self.names) if self.own_step and handles else set()
        pending = [op for outer, inner in self.graph.captures if id(outer) in handles for op in inner.consumers()]
        reached = set()
        while pending:
            if (op := pending.pop()) not in reached:
                reached.add(op)
                pending += [consumer for output in op.outputs for consumer in output.consumers()]
        return {name for name, value in self._logged.items() if getattr(value, "op", None) in reached}

    def _note_updates(self, updates: list[steps.Update]) -> list[list[Any]]:
        self._handed_variables = [(update.updater, update.variables) for update in updates]
        pairs = [list(zip(update.gradients, update.variables, strict=True)) for update in updates]
        self.without_gradient = [compat.variable_name(v) for group in pairs for g, v in group if g is None]
        kept = [[(g, v) for g, v in group if g is not None] for group in pairs]
        self.updates = [(u.updater, [v for _, v in group]) for u, group in zip(updates, kept, strict=True)]
        if updates and not self.training:
            raise ValueError("val_step must not hand over gradients.")
        if self.training and not self.own_step and not (kept and all(kept)):
            raise ValueError(
                "train_step handed over no gradient. Call self.minimize(tape, loss), with a loss that depends "
                "on the variables, and do not call the optimizer yourself."
            )
        return [[gradient for gradient, _ in group] for group in kept]

    def _batch_statistics(self) -> list[Any]:
        """BatchNorm's moving statistics, which would drift apart between replicas."""
        if self._setup.replicas.count == 1 or not self.training:
            return []
        layers = [layer for layer in self._setup.layers() if hasattr(layer, "moving_variance")]
        return [v for layer in layers if layer.trainable for v in (layer.moving_mean, layer.moving_variance)]

    def _own_optimizer_variables(self) -> list[Any]:
        """Of the optimizers that a model holds for its own `train_step`."""
        held = list(vars(self._setup.model).values()) if self.own_step else []
        held += [item for value in held if isinstance(value, (list, tuple)) for item in value]
        held += [item for value in held if isinstance(value, dict) for item in value.values()]
        return [v for value in held if compat.is_optimizer(value) for v in compat.optimizer_variables(value)]

    def _dry_run(self, batch: Batch) -> list[Any]:
        setup = self._setup

        def changeable() -> list[Any]:
            found = [v for v in setup.weights() if self.own_step or not v.trainable]
            found += self._own_optimizer_variables()
            return [compat.tf_variable(v) for v in (*found, *setup.random_states(), *setup.metric_variables())]

        before = {id(variable): variable.read_value() for variable in changeable()}

        def note_first_value(create: Callable[..., Any], **options: Any) -> Any:
            variable = create(**options)
            before[id(variable)] = variable.read_value()
            return variable

        with tf.variable_creator_scope(note_first_value):
            self._run(batch.leaves, tf.constant(batch.form.samples))
        for variable in changeable():
            variable.assign(before.get(id(variable), tf.zeros_like(variable)))
        return changeable()


def _unique_variables(updates: list[tuple[Updater, list[Any]]], updater: Updater) -> list[Any]:
    return list({id(v): v for owner, variables in updates if owner is updater for v in variables}.values())


def probe(values: Any) -> Any:
    """A scalar that is finite if all the values are. A sum is the cheapest such thing."""
    flat = [value.values if isinstance(value, tf.IndexedSlices) else value for value in tf.nest.flatten(values)]
    flat = [v for v in tf.nest.flatten(flat, expand_composites=True) if tf.is_tensor(v) and v.dtype.is_floating]
    sums = [tf.cast(tf.reduce_sum(outputs.full_precision(value)), tf.float32) for value in flat]
    return tf.add_n(sums) if sums else tf.constant(0.0)


def _written_variables(graph: Any, used: Sequence[Any], weights: Sequence[Any]) -> list[Any]:
    """The variables that a traced function may assign, in the order in which it first uses them."""
    by_handle = {id(c.handle): c for variable in used for c in compat.copies(variable)}
    for weight in weights:  # Loops and branches take the weights that they only read, too.
        if getattr(weight, "trainable", False):
            for replica_copy in compat.copies(weight):
                by_handle.pop(id(replica_copy.handle), None)
    return [
        by_handle[id(outer)]
        for outer, inner in graph.captures
        if id(outer) in by_handle and any(op.type not in _READS for op in inner.consumers())
    ]
