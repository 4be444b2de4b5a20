"""Keras 2's `fit` leaves the backward pass to the optimizer, whose subclass may change it. Keras 3's does not."""

import contextlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tftrain.compat.graphs import autograph
from tftrain.compat.optimizers import is_legacy
from tftrain.compat.types import Optimizer, Tensor, Variable
from tftrain.compat.version import KERAS_3, is_stock


def computes_gradients(optimizer: Optimizer) -> bool:
    """Whether it does so in a way of its own."""
    legacy = "_compute_gradients", "_get_gradients", "_transform_loss"
    return any(_overrides(optimizer, name) for name in (legacy if is_legacy(optimizer) else ["compute_gradients"]))


def has_own_minimize(optimizer: Optimizer) -> bool:
    return _overrides(optimizer, "minimize")


def gradients_by(
    optimizer: Optimizer, tape: Any, losses: Sequence[Tensor], factors: Sequence[Tensor], variables: Sequence[Variable]
) -> list[Any]:
    """Of the sum of each loss times its factor. A variable that the optimizer leaves out gets None."""
    with contextlib.nullcontext() if tape._recording else tape:
        total = tf.add_n([tf.reduce_sum(loss * factor) for loss, factor in zip(losses, factors, strict=True)])
    compute = optimizer._compute_gradients if is_legacy(optimizer) else optimizer.compute_gradients
    pairs = autograph(compute)(total, list(variables), tape=tape)
    by_variable = {id(variable): gradient for gradient, variable in pairs}
    return [by_variable.get(id(variable)) for variable in variables]


def _overrides(optimizer: Optimizer, method: str) -> bool:
    return not KERAS_3 and hasattr(optimizer, method) and not is_stock(getattr(optimizer, method))
