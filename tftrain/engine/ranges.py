"""Checks the ids that a step looks up. XLA takes the nearest row for one that is out of range, and a GPU zeros."""

from typing import Any

import tensorflow as tf

from tftrain.compat.types import Tensor


def check_lookups() -> dict[str, Tensor]:
    """For each lookup of numbers in the graph that is being traced, by its name: whether all its ids are in range."""
    checks = {}
    for op in () if tf.executing_eagerly() else tf.compat.v1.get_default_graph().get_operations():
        if op.type in ("GatherV2", "ResourceGather") and op.outputs[0].dtype.is_floating:
            ids = tf.cast(op.inputs[1], tf.int64)
            checks[op.name] = tf.reduce_all((ids >= 0) & (ids < _rows(op)))
    return checks


def _rows(op: tf.Operation) -> Any:
    if op.type == "ResourceGather":
        return tf.raw_ops.VariableShape(input=op.inputs[0], out_type=tf.int64)[op.get_attr("batch_dims")]
    axis = tf.get_static_value(op.inputs[2])
    return tf.shape(op.inputs[0], tf.int64)[op.inputs[2] if axis is None else axis]


def is_lookup(node: Any) -> bool:
    """Of a variable's rows."""
    return bool(node.op == "ResourceGather" or (node.op == "GatherV2" and "ReadVariableOp" in node.input[0]))


def error(lookup: str, step: int) -> Exception:
    """Of the class that a plain graph raises on a CPU."""
    message = f"At step {step}, an id of {lookup} is not in [0, the rows of its table). Mend the data, or add rows."
    return tf.errors.InvalidArgumentError(None, None, message)
