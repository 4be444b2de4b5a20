"""`train_step`, `val_step` and `compute_loss`: the part of `Trainer` that is traced and can be overridden."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from tftrain import compat
from tftrain.engine import outputs
from tftrain.engine.loss import Loss, add
from tftrain.engine.replicas import Shard, map_values
from tftrain.engine.updates import Updater


class Update(NamedTuple):
    updater: Updater
    gradients: list[Any]
    variables: list[Any]


@dataclass
class Handed:
    """What one replica's step hands to the trainer while it is traced."""

    shard: Shard
    training: bool
    updates: list[Update] = field(default_factory=list)
    losses: list[Any] = field(default_factory=list)
    parts: dict[str, Any] = field(default_factory=dict)
    for_metrics: list[tuple[Any, ...]] = field(default_factory=list)
    prediction: Any = None
    mass: Any = None


class _Current(threading.local):
    handed: Handed | None = None  # A strategy traces each replica in a thread of its own.


current = _Current()
_as_written = tf.autograph.experimental.do_not_convert


def _handed() -> Handed:
    if current.handed is None:
        raise RuntimeError("The steps run inside fit, fit_one_epoch or evaluate. To debug one, pass jit='eager'.")
    return current.handed


class Steps:
    model: Any
    _loss: Loss | None
    _regularize: bool
    _updaters: dict[str, Updater]

    @_as_written
    def train_step(self, x: Any, y: Any, sample_weight: Any) -> Mapping[str, Any]:
        """One batch of training. Returns scalars by name, which are averaged over samples and logged."""
        with tf.GradientTape() as tape:
            prediction, logs = self._predict(x, y, sample_weight, training=True)
        self.minimize(tape, logs["loss"])
        self._explain_missing_gradients(x, y, prediction, sample_weight)
        return logs

    @_as_written
    def val_step(self, x: Any, y: Any, sample_weight: Any) -> Mapping[str, Any]:
        """One batch of validation. Returns scalars by name, as `train_step` does."""
        return self._predict(x, y, sample_weight, training=False)[1]

    @_as_written
    def compute_loss(self, x: Any, y: Any, prediction: Any, sample_weight: Any) -> Any:
        """The mean loss of a batch, with `model.losses`. An override may return a dict with a "loss"."""
        handed = current.handed or Handed(Shard(), training=False)
        if compat.overrides(self.model, "compute_loss"):
            return tf.reduce_mean(compat.model_loss(self.model, x, y, prediction, sample_weight, handed.training))
        terms = []
        if self._loss is not None:
            total, parts, handed.mass = self._loss(y, prediction, sample_weight, handed.shard)
            handed.parts.update(parts)
            terms.append(total)
        if self._regularize:
            terms += [tf.reduce_sum(outputs.full_precision(term)) for term in self.model.losses]
        if not terms:
            raise ValueError(
                "loss=None uses the model's own loss, but the model is not compiled with one, does not "
                "override compute_loss, and calls no add_loss. Pass a loss."
            )
        return add(terms)

    @_as_written
    def minimize(self, tape: Any, loss: Any, variables: Sequence[Any] | None = None, optimizer: Any = None) -> None:
        """Hand over the gradients of a batch's mean loss. They are applied when the step has returned."""
        handed, updater = _handed(), self._updater_of(optimizer)
        variables = list(self.model.trainable_weights if variables is None else variables)
        if not variables:
            raise ValueError("There is no trainable weight: every layer is frozen, or the model has none.")
        # Scaling the seed of the backward pass equals scaling the loss, and needs no tape around it.
        scale = updater.loss_scale() if updater.scales_loss else 1.0
        seed = handed.shard.weigh(tf.ones_like(loss) * tf.cast(scale, loss.dtype))
        seed = seed / tf.cast(tf.size(loss), loss.dtype) if loss.shape.rank != 0 else seed
        gradients = tape.gradient(loss, [compat.tf_variable(v) for v in variables], output_gradients=seed)
        if updater.scales_loss:
            gradients = [g if g is None else map_values(g, lambda v: v / tf.cast(scale, v.dtype)) for g in gradients]
        handed.losses.append(loss)
        handed.updates.append(Update(updater, gradients, variables))

    @_as_written
    def apply_gradients(self, gradients: Sequence[Any], variables: Sequence[Any], optimizer: Any = None) -> None:
        """Hand over gradients of a batch's mean loss that you computed yourself, with no loss scale."""
        handed = _handed()
        weighed = [None if gradient is None else handed.shard.weigh(gradient) for gradient in gradients]
        handed.updates.append(Update(self._updater_of(optimizer), weighed, list(variables)))

    @_as_written
    def update_metrics(self, y: Any, prediction: Any, sample_weight: Any = None) -> None:
        """Feed a batch to `metrics` and `weighted_metrics`."""
        masks = {name: compat.mask_of(v) for name, v in outputs.named_outputs(self.model, prediction).items()}
        handed = _handed()
        handed.prediction = prediction
        handed.for_metrics.append((y, outputs.full_precision(prediction), sample_weight, masks))

    def _overrides(self, method: str) -> bool:
        return getattr(getattr(self, method), "__func__", None) is not getattr(Steps, method)

    def _predict(self, x: Any, y: Any, sample_weight: Any, training: bool) -> tuple[Any, dict[str, Any]]:
        prediction = compat.autograph(self.model.__call__)(x, training=training)
        loss = compat.autograph(self.compute_loss)(x, y, prediction, sample_weight)
        logs = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
        if not tf.is_tensor(logs.get("loss")):
            raise TypeError('compute_loss must return a tensor, or a dict with a tensor under "loss".')
        self.update_metrics(y, prediction, sample_weight)
        return prediction, logs

    def _updater_of(self, optimizer: Any) -> Updater:
        for name, updater in self._updaters.items():
            if optimizer is updater.given or optimizer is updater.stands_for or (optimizer is None and name == ""):
                return updater
        if optimizer is None:
            raise ValueError("Training needs an optimizer: pass optimizer=, or compile the model with one.")
        raise ValueError("The step uses an optimizer that the trainer does not know. Pass it to register().")

    def _explain_missing_gradients(self, x: Any, y: Any, prediction: Any, sample_weight: Any) -> None:
        missing = [gradient is None for gradient in _handed().updates[-1].gradients]
        # A regulariser gives its weights a gradient even when the loss gives none.
        only_the_loss = self._loss is not None and not self._overrides("compute_loss")
        if not (all(missing) or (any(missing) and only_the_loss)):
            return
        leaves = tf.nest.flatten(prediction, expand_composites=True)
        watched = [v for v in leaves if tf.is_tensor(v) and v.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            # A copy, because Keras's cross-entropies reach past a softmax for its logits.
            copied = tf.nest.map_structure(
                lambda v: v * 1 if tf.is_tensor(v) and v.dtype.is_floating else v, prediction
            )
            loss = compat.autograph(self.compute_loss)(x, y, copied, sample_weight)
        reached = tape.gradient(loss["loss"] if isinstance(loss, Mapping) else loss, watched) if watched else [1]
        causes = "rounding, comparing, argmax, a cast to integers, stop_gradient or NumPy"
        if all(gradient is None for gradient in reached):
            raise ValueError(
                f"The loss cuts the gradient: it does not depend smoothly on the prediction. Look for {causes} "
                "in the loss. Such a value can be a metric, but not a loss."
            )
        if all(missing):
            raise ValueError(
                "The model cuts the gradient: its output does not depend smoothly on any trainable weight. "
                f"Look for {causes} in the model."
            )
