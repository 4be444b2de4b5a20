"""The factor that keeps float16 gradients from vanishing, and how it follows overflows."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Optimizer, Tensor, Variable


class LossScale:
    """Uses a `LossScaleOptimizer`'s own variables, but not its `apply`: only the guard can tell an overflow
    from a bad batch, and a bad batch must not change the scale."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._inner = optimizer, compat.inner_optimizer(optimizer)
        self._settings = compat.loss_scale_settings(optimizer)
        self.is_wrapped = self._settings is not None
        self.variables: Sequence[Any] = ()  # The scale and the steps since it changed, if it is dynamic.
        methods = "apply", "apply_gradients", "compute_gradients", "scale_loss"
        replaced = [name for name in methods if hasattr(optimizer, name)]
        if self._settings and not all(compat.is_stock(getattr(optimizer, name)) for name in replaced):
            raise ValueError(
                f"{type(optimizer).__name__} changes how a LossScaleOptimizer works, and tftrain's guard takes "
                "over that work. Subclass the optimizer inside it instead."
            )

    def build(self, weights: Sequence[Variable]) -> None:
        self.variables = compat.loss_scale_variables(self._optimizer, weights) or ()

    def value(self) -> Any:
        """What the loss is multiplied by, or None."""
        if self.variables:
            return compat.copies(self.variables[0])[0].read_value()
        return tf.constant(self._settings[0]) if self._settings else own_scale(self._inner)

    def may_overflow(self) -> Any:
        """Whether a non-finite gradient can be put down to the scale."""
        return self.value() > 1 if self.variables else tf.constant(False)

    def adjust(self, counts: Tensor, finite: Tensor) -> None:
        """Halve after an overflow, and double after enough steps without one."""
        if not self.variables or not self._settings:
            return
        scale, steps = (compat.copies(variable)[0].read_value() for variable in self.variables)
        grow = finite & (steps + 1 >= self._settings[1])
        scaled = tf.where(finite, tf.where(grow, tf.minimum(scale * 2, 2.0**100), scale), scale / 2)
        counted = tf.where(finite & ~grow, steps + 1, tf.zeros_like(steps))
        compat.write(self.variables[0], tf.where(counts, scaled, scale))
        compat.write(self.variables[1], tf.where(counts, counted, steps))


def own_scale(optimizer: Optimizer) -> Any:
    """What an optimizer expects its gradients to be multiplied by, as with `loss_scale_factor`, or None."""
    one = tf.constant(1.0)
    scale = optimizer.scale_loss(one) if hasattr(optimizer, "scale_loss") else one
    return None if scale is one else scale


def is_state(variable: Variable) -> bool:
    """The "gradient" of a float8 layer's scale is its next value, and is never scaled."""
    return bool(compat.KERAS_3 and getattr(variable, "overwrite_with_gradient", False))
