"""Keras's losses: their values before the reduction, the reduction, and masks."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tftrain.compat.graphs import autograph
from tftrain.compat.patching import patched
from tftrain.compat.types import KerasLoss, Tensor
from tftrain.compat.version import KERAS_3, keras

_BASE = sys.modules[keras.losses.Loss.__module__]
_FunctionWrapper = keras.losses.MeanSquaredError.__base__


def comes_from_logits(prediction: Tensor) -> bool:
    """Keras marks what its softmax and sigmoid return."""
    return hasattr(prediction, "_keras_logits")


def mask_of(tensor: Tensor) -> Any:
    return getattr(tensor, "_keras_mask", None)


def with_mask(tensor: Tensor, mask: Tensor) -> Any:
    if mask is not None:
        tensor._keras_mask = mask
    return tensor


def as_loss(function: Callable[..., Any]) -> Any:
    """A function as `compile` wraps it."""
    return _FunctionWrapper(lambda y, prediction: autograph(function)(y, prediction), name="loss")


def as_compile_passes(y: Tensor, prediction: Tensor) -> Any:
    """The targets as a compiled loss or metric gets them: Keras 2 matches them to the prediction first."""
    if KERAS_3 or not (isinstance(y, tf.Tensor) and isinstance(prediction, tf.Tensor)):
        return y
    if y.shape.rank == 1 and prediction.shape.rank == 2:
        y = y[:, None]
    return tf.cast(y, prediction.dtype) if y.dtype.is_floating and prediction.dtype.is_floating else y


def unreduced(loss: KerasLoss, y: Tensor, prediction: Tensor) -> Any:
    """What `loss.call` returns when Keras's `__call__` hands it these arguments."""
    returned = []

    def call(*arguments: Any) -> Any:
        returned.append(autograph(loss.call)(*arguments))
        return tf.constant(0.0)

    _twin(loss, call=call)(y, prediction)
    return returned[0]


def reduced(loss: KerasLoss, values: Tensor, sample_weight: Tensor, reduction: str) -> Any:
    """What Keras's `__call__` makes of values that `loss.call` has returned, with their mask."""
    unused = tf.constant(0.0)
    return _twin(loss, call=lambda *_: values, reduction=reduction)(unused, unused, sample_weight)


def _twin(loss: KerasLoss, call: Callable[..., Any], **changes: Any) -> Any:
    """`copy.copy` would serialise the loss, and lose the arguments that its `get_config` leaves out."""
    twin = object.__new__(type(loss))
    vars(twin).update(vars(loss), call=tf.autograph.experimental.do_not_convert(call), **changes)
    return twin


@contextlib.contextmanager
def losses_of_one_device() -> Iterator[None]:
    """Make each Keras loss return its shard's own mean.

    Under a strategy, Keras 3 divides it by the number of replicas and Keras 2 refuses it. That suits equal
    shards only, and would also reach a loss that the user's function or step calls.
    """
    with patched(_BASE if KERAS_3 else _BASE.losses_utils, scale_loss_for_distribution=lambda value: value):
        if KERAS_3:
            yield
            return
        base, before = keras.losses.Loss, keras.losses.Loss._get_reduction
        base._get_reduction = lambda loss: "sum_over_batch_size" if loss.reduction == "auto" else loss.reduction
        try:
            yield
        finally:
            base._get_reduction = before
