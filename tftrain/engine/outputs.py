"""Pairs a model's outputs with their targets, for losses and metrics alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tftrain import arguments


def named_outputs(model: Any, prediction: Any) -> dict[str, Any]:
    if isinstance(prediction, Mapping):
        return {key: prediction[key] for key in sorted(prediction, key=str)}
    outputs = list(prediction) if isinstance(prediction, (list, tuple)) else [prediction]
    names = list(getattr(model, "output_names", None) or ())
    if len(set(names)) != len(outputs):
        names = [f"output_{number}" for number in range(1, len(outputs) + 1)]
    return dict(zip(names, outputs, strict=True))


def per_output(what: str, given: Any, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """One entry for each output: from a dict by name, from a list in order, or the same for all."""
    if isinstance(given, Mapping):
        arguments.known_keys(f"output in {what}:", given, outputs)
        return {name: given.get(name) for name in outputs}
    if not isinstance(given, (list, tuple)):
        return dict.fromkeys(outputs, given)
    if len(given) != len(outputs):
        raise ValueError(
            f"{what} has {len(given)} entries, but the model has {len(outputs)} outputs ({', '.join(outputs)})."
        )
    return dict(zip(outputs, given, strict=True))


def is_keras_function(function: Any) -> bool:
    return str(getattr(function, "__module__", None)).startswith(("keras.", "tf_keras."))


def full_precision(prediction: Any) -> Any:
    """A mixed-precision model's outputs as float32, in which sums of them are accurate."""

    def widen(value: Any) -> Any:
        return tf.cast(value, tf.float32) if getattr(value, "dtype", None) in (tf.float16, tf.bfloat16) else value

    return tf.nest.map_structure(widen, prediction)


def align(y: Any, prediction: Any) -> tuple[Any, Any]:
    """Give targets (N,) and predictions (N, 1) one rank, which would otherwise broadcast to (N, N)."""
    if not isinstance(y, tf.Tensor) or not isinstance(prediction, tf.Tensor):
        return y, prediction
    if prediction.shape.rank == 1:
        prediction = prediction[:, None]
    rank = prediction.shape.rank
    if y.shape.rank == 1 or (rank and y.shape.rank == rank - 1 and prediction.shape[-1] == 1):
        y = y[..., None]
    if y.dtype.is_floating or y.dtype.is_bool:
        y = tf.cast(y, prediction.dtype)
    return y, prediction


def spread(weight: Any, values: Any) -> Any:
    """Weights or a mask in the shape of the values that they weigh."""
    weight = tf.cast(weight, values.dtype)
    if values.shape.rank is None:
        return weight
    while weight.shape.rank > values.shape.rank and weight.shape[-1] == 1:
        weight = weight[..., 0]
    if weight.shape.rank > values.shape.rank:
        raise ValueError(
            f"sample_weight of shape {weight.shape} cannot weigh values of shape {values.shape}. "
            "Pass one weight a sample."
        )
    while weight.shape.rank < values.shape.rank:
        weight = weight[..., None]
    return weight * tf.ones_like(values)
