"""Every form of `loss=` as one scalar, with its parts."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from tftrain import compat
from tftrain.arguments import describe
from tftrain.compat import keras
from tftrain.engine import outputs
from tftrain.engine.replicas import Shard
from tftrain.errors import warn


class Value(NamedTuple):
    total: Any
    parts: dict[str, Any]
    mass: Any = None  # What the mean divided by, over all replicas, where that is one number.


class Loss:
    def __init__(self, model: Any, given: Any, weights: Any = None) -> None:
        self._model, self._weights = model, weights
        self.is_output = isinstance(given, str) and given == "output"
        self.given = given if self.is_output else tf.nest.map_structure(_resolve, given)
        self.takes_all_outputs = self.is_output or (callable(self.given) and not _is_keras(self.given))
        self._warned = False

    def sums_over_samples(self) -> bool:
        return any(getattr(loss, "reduction", None) == "sum" for loss in tf.nest.flatten(self.given))

    def __call__(self, y: Any, prediction: Any, sample_weight: Any, shard: Shard) -> Value:
        if self.takes_all_outputs:
            mask = compat.mask_of(prediction)
            values = outputs.full_precision(prediction)
            if not self.is_output:
                values = self._call(self.given, y, values)
            if isinstance(values, (list, tuple)):
                values = {f"part_{number}": value for number, value in enumerate(values, start=1)}
            if not isinstance(values, Mapping):
                values = {"loss": values}
            terms = {name: _reduce(value, sample_weight, mask, None, shard) for name, value in values.items()}
        else:
            terms = self._per_output(y, prediction, sample_weight, shard)
        return self._combine(terms)

    def _per_output(self, y: Any, prediction: Any, sample_weight: Any, shard: Shard) -> dict[str, Any]:
        named = outputs.named_outputs(self._model, prediction)
        targets = outputs.per_output("y", y, named)
        weights = outputs.per_output("sample_weight", sample_weight, named)
        terms: dict[str, Any] = {}
        for name, loss in outputs.per_output("loss", self.given, named).items():
            if loss is None:
                terms[name] = None
                continue
            if targets[name] is None:
                raise ValueError(f"The output {name!r} has a loss, but the batch has no target for it.")
            values = self._call(loss, targets[name], outputs.full_precision(named[name]))
            reduction = getattr(loss, "reduction", None) if _is_keras(loss) else None
            terms[name] = _reduce(values, weights[name], compat.mask_of(named[name]), reduction, shard)
        return terms

    def _combine(self, terms: dict[str, Any]) -> Value:
        factors = outputs.per_output("loss_weights", self._weights, terms)
        terms = {name: term for name, term in terms.items() if term is not None}
        if not terms:
            raise ValueError("loss is None for every output.")
        # A function that returns its own "loss" among its parts has already added them up.
        added = ["loss"] if self.takes_all_outputs and "loss" in terms else list(terms)
        weighted = [terms[name][0] * (1.0 if factors[name] is None else factors[name]) for name in added]
        parts = {
            name if "loss" in str(name) and self.takes_all_outputs else f"{name}_loss": value
            for name, (value, _) in terms.items()
            if len(terms) > 1 and not (self.takes_all_outputs and name == "loss")
        }
        return Value(add(weighted), parts, terms[added[0]][1] if len(added) == 1 else None)

    def _call(self, loss: Any, y: Any, prediction: Any) -> Any:
        if _is_keras(loss):
            y, prediction = outputs.align(y, prediction)
            if isinstance(loss, keras.losses.Loss):
                return compat.autograph(compat.unreduced(loss))(y, prediction)
        elif not self._warned and _would_broadcast(y, prediction):
            self._warned = True
            warn(
                f"The loss function gets targets of shape {y.shape} and predictions of shape "
                f"{prediction.shape}, as given. Subtracting those compares every target with every "
                "prediction; if it does, reshape the targets to match."
            )
        return compat.autograph(loss)(y, prediction)


def add(terms: list[Any]) -> Any:
    return sum((tf.cast(term, terms[0].dtype) for term in terms[1:]), terms[0])


def _resolve(loss: Any) -> Any:
    if isinstance(loss, str):
        with contextlib.suppress(ValueError, TypeError):
            if callable(found := keras.losses.get(loss)):
                return found
        raise ValueError(f"loss={loss!r} is not the name of a Keras loss, nor 'output'.")
    if loss is not None and (not callable(loss) or isinstance(loss, (type, keras.Model))):
        raise TypeError(
            "loss must be a Keras loss, its name, a function (y, prediction), a list or dict of those, "
            f"'output' or None; got {describe(loss)}. The order is model, loss, optimizer."
        )
    return loss


def _is_keras(loss: Any) -> bool:
    if isinstance(loss, keras.losses.Loss):
        return True
    return not isinstance(loss, keras.layers.Layer) and outputs.is_keras_function(loss)


def _would_broadcast(y: Any, prediction: Any) -> bool:
    if not isinstance(y, tf.Tensor) or not isinstance(prediction, tf.Tensor):
        return False
    short, long = sorted((y.shape, prediction.shape), key=lambda shape: shape.rank or 0)
    return bool(short.rank) and long.rank == short.rank + 1 and long[-1] == 1


def _reduce(values: Any, weight: Any, mask: Any, reduction: str | None, shard: Shard) -> tuple[Any, Any]:
    """A scalar whose mean over the replicas, weighted by their shares, is the loss of the global batch."""
    if isinstance(values, tf.RaggedTensor):
        values = tf.reduce_mean(values, axis=list(range(1, values.shape.rank)))
    if not tf.is_tensor(values) and not isinstance(values, float):
        raise TypeError(f"The loss must return a tensor; it returned {describe(values)}.")
    values = tf.convert_to_tensor(values)
    if not values.dtype.is_floating:
        values = tf.cast(values, tf.float32)
    if values.shape.rank == 0:
        if weight is not None:
            raise ValueError(
                "The batch has sample weights, but the loss returns a scalar, which cannot be weighted. "
                "Return one value a sample."
            )
        return values, None
    if mask is not None and mask.shape.rank > (values.shape.rank or 0):
        mask = None  # The loss has reduced over the masked axis itself.
    mask = None if mask is None else outputs.spread(mask, values)
    weight = None if weight is None else outputs.spread(weight, values)
    if mask is not None:
        weight = mask if weight is None else weight * mask
    total = tf.reduce_sum(values if weight is None else values * weight)
    scale_up = tf.cast(shard.scale_up, total.dtype)
    if reduction == "sum":
        return total * scale_up, None
    counted = weight if reduction == "mean_with_sample_weight" else mask
    if counted is None:
        size = tf.cast(tf.size(values), total.dtype)
        return total / size, size * scale_up
    mass = shard.total(tf.stop_gradient(tf.reduce_sum(counted)) * shard.weigh(scale_up))
    return tf.math.divide_no_nan(total * scale_up, mass), mass
