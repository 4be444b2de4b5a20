"""Keras's losses: their values before the reduction, the reduction, and masks."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tftrain.compat.graphs import autograph
from tftrain.compat.patching import patched
from tftrain.compat.types import KerasLoss, Tensor
from tftrain.compat.version import KERAS_3, is_stock, keras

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

    _stock_call(loss, call)(y, prediction)
    return returned[0]


def reduced(loss: KerasLoss, values: Tensor, sample_weight: Tensor, reduction: str) -> Any:
    """What Keras's `__call__` makes of values that `loss.call` has returned, with their mask."""
    if sample_weight is not None and values.shape.rank == 0 and sample_weight.shape.rank == 1:
        sample_weight = sample_weight[:, None]  # As Keras 2's `fit` does, whose losses would try to squeeze it.
    unused = tf.constant(0.0)
    return _stock_call(loss, lambda *_: values, reduction=reduction)(unused, unused, sample_weight)


def _stock_call(loss: KerasLoss, call: Callable[..., Tensor], **changes: str) -> Callable[..., Tensor]:
    """Keras's `__call__` on a twin with another `call`. `copy.copy` would lose what `get_config` leaves out."""
    twin = object.__new__(type(loss))
    vars(twin).update(vars(loss), call=tf.autograph.experimental.do_not_convert(call), **changes)
    return functools.partial(next(kind for kind in type(loss).__mro__ if is_stock(kind)).__call__, twin)


def added_loss(value: Tensor) -> Tensor:
    """One of `model.losses` as a scalar. Of a value for each sample, Keras 2 follows the sum but logs the mean."""
    total = tf.reduce_sum(value)
    return total if KERAS_3 or not value.shape.rank else total + tf.stop_gradient(tf.reduce_mean(value) - total)


@contextlib.contextmanager
def redirected_losses(call: Callable[..., Tensor | None], distributed: bool) -> Iterator[None]:
    """Send each Keras loss that takes a mean to `call(loss, y, prediction, weight)`, unless that returns None.

    All losses then return their shard's own mean. Under a strategy, Keras 3 would divide it by the number of
    replicas, which suits equal shards only, and Keras 2 would refuse it.
    """
    base, original = keras.losses.Loss, keras.losses.Loss.__call__

    @functools.wraps(original)
    def redirect(loss: KerasLoss, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> Tensor:
        passes = "call" in vars(loss) or loss.reduction in (None, "none", "sum")  # A twin has its own `call`.
        value = None if passes else call(loss, y_true, y_pred, sample_weight)
        return original(loss, y_true, y_pred, sample_weight) if value is None else value

    with contextlib.ExitStack() as patches:
        patches.enter_context(patched(base, __call__=tf.autograph.experimental.do_not_convert(redirect)))
        if distributed:
            unscaled = {"scale_loss_for_distribution": lambda value: value}
            patches.enter_context(patched(_BASE if KERAS_3 else _BASE.losses_utils, **unscaled))
            meant = {"auto": "sum_over_batch_size"}  # On Keras 2.
            patches.enter_context(patched(base, _get_reduction=lambda loss: meant.get(loss.reduction, loss.reduction)))
        yield
