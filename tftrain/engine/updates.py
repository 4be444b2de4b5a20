"""Applies gradients through one optimizer: loss scale, accumulation, and layers that join late."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.arguments import describe
from tftrain.compat import keras
from tftrain.engine.replicas import Replicas


def resolve_optimizer(optimizer: Any, replicas: Replicas) -> Any:
    if isinstance(optimizer, str):
        try:
            with replicas.scope():
                return keras.optimizers.get(optimizer)
        except (ValueError, TypeError) as error:
            raise ValueError(f"optimizer={optimizer!r} is not the name of a Keras optimizer.") from error
    if not compat.is_optimizer(optimizer):
        raise TypeError(
            f"optimizer must be a Keras optimizer or its name; got {describe(optimizer)}. "
            "The order is model, loss, optimizer."
        )
    return optimizer


class Updater:
    """An optimizer, and a twin of it for each group of variables that it was not built for.

    A twin shares the rate but counts its own steps, so that a layer unfrozen late starts with the bias
    correction of step 1, and frozen layers cost no optimizer memory.
    """

    def __init__(self, optimizer: Any, replicas: Replicas, accumulate: int, half_precision: bool) -> None:
        self.given = self.stands_for = optimizer  # They differ in a diagnostic, which trains a copy.
        self.optimizer = compat.inner_optimizer(optimizer)
        self._replicas = replicas
        if replicas.strategy:
            self._distribute()
        self._scaler = optimizer
        if half_precision and optimizer is self.optimizer:
            with replicas.scope():
                self._scaler = keras.mixed_precision.LossScaleOptimizer(optimizer)
        self._scaling = compat.loss_scale_settings(self._scaler)
        self._scale_variables: tuple[Any, Any] | None = None
        self.groups: list[tuple[Any, list[Any]]] = []
        self.trained: list[Any] = []  # The variables that get gradients now.
        self._sums: dict[int, Any] = {}
        self.mass: Any = None
        self.accumulate_over(accumulate)

    def accumulate_over(self, batches: int) -> None:
        if batches > 1 and self.mass is None:
            with compat.plain_variables():
                self.mass = tf.Variable(0.0, dtype=tf.float64)
            with self._replicas.scope():
                for _, group in self.groups:
                    self._add_sums(group)

    @property
    def scales_loss(self) -> bool:
        return self._scaling is not None

    def cover(self, variables: Sequence[Any], universe: Sequence[Any] = ()) -> None:
        """Build optimizer state for those of `variables` that have none."""
        with self._replicas.scope():
            if not self.groups and compat.optimizer_is_built(self.optimizer):
                known = [v for v in universe or variables if compat.optimizer_knows(self.optimizer, v)]
                self._add_group(self.optimizer, known)
            covered = {id(variable) for _, group in self.groups for variable in group}
            new = list({id(v): v for v in variables if id(v) not in covered}.values())
            if new:
                optimizer = compat.clone_optimizer(self.optimizer) if self.groups else self.optimizer
                compat.build_optimizer(optimizer, new)
                self._add_group(optimizer, new)
            if self.groups:
                self._scale_variables = compat.loss_scale_variables(self._scaler, self.groups[0][1])

    def variables(self) -> list[Any]:
        """The state of the optimizers and of the loss scale."""
        found = [v for optimizer, _ in self.groups for v in compat.optimizer_variables(optimizer)]
        return [*found, *(self._scale_variables or ())]

    def accumulators(self) -> list[Any]:
        return [self.mass, *self._sums.values()] if self._sums else []

    def averages(self) -> list[tuple[Any, Any]]:
        """Each variable with its moving average, under `use_ema`."""
        return [
            (variable, averages[compat.optimizer_position(optimizer, variable)])
            for optimizer, group in self.groups
            if (averages := compat.averages(optimizer)) and compat.read(optimizer.iterations) > 0
            for variable in group
        ]

    def rate(self) -> Any:
        """The rate of the next update, as a tensor."""
        source = compat.rate_source(self.optimizer)
        if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
            return tf.cast(source(compat.copies(self.optimizer.iterations)[0].read_value()), tf.float32)
        return tf.cast(source() if callable(source) else compat.copies(source)[0].read_value(), tf.float32)

    def loss_scale(self) -> Any:
        if self._scale_variables:
            return compat.copies(self._scale_variables[0])[0].read_value()
        return tf.constant(self._scaling[0] if self._scaling else 1.0)

    def may_overflow(self) -> Any:
        """Whether a non-finite gradient can be put down to the loss scale."""
        return self.loss_scale() > 1 if self._scale_variables else tf.constant(False)

    def adjust_loss_scale(self, counts: Any, finite: Any) -> None:
        """Halve after an overflow, and double after enough steps without one."""
        if not self._scale_variables or not self._scaling:
            return
        scale, steps = (compat.copies(variable)[0].read_value() for variable in self._scale_variables)
        grow = finite & (steps + 1 >= self._scaling[1])
        scaled = tf.where(finite, tf.where(grow, tf.minimum(scale * 2, 2.0**100), scale), scale / 2)
        counted = tf.where(finite & ~grow, steps + 1, tf.zeros_like(steps))
        compat.write(self._scale_variables[0], tf.where(counts, scaled, scale))
        compat.write(self._scale_variables[1], tf.where(counts, counted, steps))

    def apply(self, gradients: Any, variables: Sequence[Any], dense: bool) -> None:
        rate = self.rate()
        for twin, _ in self.groups[1:]:
            compat.write(compat.rate_source(twin), rate)
        split = self._replicas.strategy is not None
        with compat.no_aggregation([o for o, _ in self.groups]) if split else contextlib.nullcontext():
            self._replicas.run(lambda own: self._apply_on_replica(own, variables, dense), gradients)

    def accumulate(self, gradients: Any, variables: Sequence[Any], mass: Any) -> None:
        def on_replica(own: Sequence[Any]) -> None:
            for gradient, variable in zip(own, variables, strict=True):
                total = self._sums[id(variable)]
                total.assign_add(tf.convert_to_tensor(gradient) * tf.cast(mass, total.dtype))

        self._replicas.run(on_replica, gradients)
        compat.write(self.mass, self.mass + tf.cast(mass, tf.float64))

    def apply_accumulated(self) -> None:
        sums, mass = [self._sums[id(variable)] for variable in self.trained], tf.identity(self.mass)
        means = self._replicas.run(lambda: [total / tf.cast(mass, total.dtype) for total in sums])
        self.apply(means, self.trained, dense=True)
        self.drop_accumulated()

    def drop_accumulated(self) -> None:
        for accumulator in self.accumulators():
            compat.write(accumulator, tf.zeros(accumulator.shape, accumulator.dtype))

    def _apply_on_replica(self, gradients: Sequence[Any], variables: Sequence[Any], dense: bool) -> None:
        gradients = [_merge_rows(gradient, dense) for gradient in gradients]
        if len(self.groups) > 1 and (limit := getattr(self.optimizer, "global_clipnorm", None)):
            gradients, _ = tf.clip_by_global_norm(gradients, limit)  # Each twin sees only its own.
        for optimizer, group in self.groups:
            members = set(map(id, group))
            pairs = [(g, v) for g, v in zip(gradients, variables, strict=True) if id(v) in members]
            if pairs:
                compat.apply_reduced(optimizer, self._densify_for_clipping(pairs))

    def _densify_for_clipping(self, pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
        if not any(getattr(self.optimizer, name, None) for name in ("clipnorm", "clipvalue", "global_clipnorm")):
            return pairs
        return [(tf.convert_to_tensor(gradient), variable) for gradient, variable in pairs]

    def _add_group(self, optimizer: Any, variables: list[Any]) -> None:
        self.groups.append((optimizer, variables))
        self._add_sums(variables)

    def _add_sums(self, variables: list[Any]) -> None:
        for variable in () if self.mass is None else variables:
            self._sums[id(variable)] = tf.Variable(
                tf.zeros(variable.shape, compat.tf_variable(variable).dtype),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
            )

    def _distribute(self) -> None:
        if getattr(self.optimizer, "gradient_accumulation_steps", None):
            raise ValueError(
                "The optimizer's gradient_accumulation_steps fails under a strategy. Pass accumulate= instead."
            )
        if not compat.optimizer_is_built(self.optimizer):
            with self._replicas.scope():
                compat.move_into_scope(self.given)
        elif not compat.is_distributed(self.optimizer.iterations):
            raise ValueError("The optimizer has been used outside the model's strategy. Pass a new one.")


def _merge_rows(gradient: Any, dense: bool) -> Any:
    """Add up the repeated rows of a sparse gradient: Adam and its kin would square them one by one."""
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    if dense:
        return tf.convert_to_tensor(gradient)
    rows, places = tf.unique(gradient.indices)
    values = tf.math.unsorted_segment_sum(gradient.values, places, tf.shape(rows)[0])
    return tf.IndexedSlices(values, rows, gradient.dense_shape)
