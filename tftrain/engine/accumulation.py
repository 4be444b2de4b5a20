"""`accumulate=`: sums of gradients, each batch weighted by what its loss counts."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Tensor, Variable
from tftrain.engine.replicas import Replicas


class Accumulator:
    """Terms of a loss that count different things, such as two outputs with masks, each have a slot."""

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self._counts: list[Any] = []
        self._sums: list[dict[int, Any]] = []

    def build(self, weights: Sequence[Variable], slots: int = 1) -> None:
        while len(self._counts) < slots:
            with self._replicas.placed(), compat.plain_variables():
                self._counts.append(tf.Variable(0.0, dtype=tf.float64))
            self._sums.append({})
        with self._replicas.scope():
            for sums, weight in ((s, w) for s in self._sums for w in weights if id(w) not in s):
                sums[id(weight)] = tf.Variable(
                    tf.zeros(weight.shape, compat.tf_variable(weight).dtype),
                    trainable=False,
                    synchronization=tf.VariableSynchronization.ON_READ,
                    aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA,
                )

    def variables(self) -> list[Any]:
        return [v for count, sums in zip(self._counts, self._sums, strict=True) for v in (count, *sums.values())]

    def holds_any(self) -> Any:
        return tf.reduce_any([count > 0 for count in self._counts])

    def add(self, slot: int, gradients: Any, weights: Sequence[Variable], count: Tensor, counted: bool) -> None:
        """A step that hands over several times is still one batch: after the first, it is `counted`."""

        def on_replica(own: Sequence[Any]) -> None:
            for gradient, weight in zip(own, weights, strict=True):
                total = self._sums[slot][id(weight)]
                total.assign_add(tf.convert_to_tensor(gradient) * tf.cast(count, total.dtype))

        self._replicas.run(on_replica, gradients)
        if not counted:
            self._counts[slot].assign_add(tf.cast(count, tf.float64))

    def means(self, weights: Sequence[Variable]) -> Any:
        counts = [tf.identity(count) for count in self._counts]

        def mean(weight: Tensor) -> Any:
            slots = zip((sums[id(weight)] for sums in self._sums), counts, strict=True)
            return tf.add_n([tf.math.divide_no_nan(total, tf.cast(count, total.dtype)) for total, count in slots])

        return self._replicas.run(lambda: list(map(mean, weights)))

    def clear(self) -> None:
        for variable in self.variables():
            compat.write(variable, tf.zeros(variable.shape, variable.dtype))
