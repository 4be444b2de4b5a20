"""Tracing, traced graphs and `tf.data` pipelines."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.framework import auto_control_deps_utils, config
from tensorflow.python.util import _pywrap_util_port

from tftrain.compat.types import Graph, Tensor
from tftrain.compat.version import KERAS_3


def autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a user's function use Python's `if` and `for` on tensors, without converting our own code."""
    if tf.executing_eagerly():
        return function
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled)


def dataset_stages(dataset: tf.data.Dataset) -> Iterator[tuple[str, bool, list[Any]]]:
    """For each stage of a pipeline: its kind, whether it lacks a seed that it needs, and its graphs."""
    seeds = [getattr(dataset, name, None) for name in ("_seed", "_seed2")]
    unseeded = all(seed is not None and int(seed) == 0 for seed in seeds)
    graphs = [wrapper.function.graph for wrapper in dataset._functions()]
    yield type(dataset).__name__.lstrip("_"), unseeded, graphs
    for source in dataset._inputs():
        yield from dataset_stages(source)


def undistributed(dataset: tf.distribute.DistributedDataset) -> tf.data.Dataset:
    """What was given to `experimental_distribute_dataset`."""
    if (original := getattr(dataset, "_original_dataset", None)) is None:
        raise ValueError(
            "A dataset from distribute_datasets_from_function has batches for single replicas. Pass a "
            "tf.data.Dataset of global batches, which tftrain splits itself."
        )
    return original


def without_last_prefetch(dataset: tf.data.Dataset) -> tf.data.Dataset:
    return dataset._inputs()[0] if type(dataset).__name__.lstrip("_") == "PrefetchDataset" else dataset


def shuffle_buffer_bytes(dataset: tf.data.Dataset) -> int:
    """At least what a pipeline's shuffles hold when they are full."""
    own = 0
    if "Shuffle" in type(dataset).__name__:
        specs = tf.nest.flatten(dataset.element_spec, expand_composites=True)
        sizes = [(spec.shape.num_elements() or 1) * spec.dtype.size for spec in specs if spec.dtype.is_numpy_compatible]
        counts = [count for count in (int(dataset._buffer_size), int(dataset.cardinality())) if count > 0]
        own = min(counts, default=0) * sum(sizes)
    return own + sum(map(shuffle_buffer_bytes, dataset._inputs()))


def iterator_state(iterator: Any, shuffles: int) -> bytes | None:
    """What a `tf.train.Checkpoint` would write to a file, unless that is incomplete just now.

    It leaves out a shuffle that has run dry, and with it the seed of that shuffle's next order.
    """
    with tf.device("CPU:0"):
        state = tf.raw_ops.SerializeIterator(resource_handle=iterator._iterator_resource, external_state_policy=1)
        content = bytes(tf.io.serialize_tensor(state).numpy())
    return content if content.count(b"epoch_num_random_samples") == shuffles else None


def set_iterator_state(iterator: Any, state: bytes) -> None:
    with tf.device("CPU:0"):
        parsed = tf.io.parse_tensor(state, tf.variant)
        tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=parsed)


def ops_are_deterministic() -> bool:
    return bool(config.is_op_determinism_enabled())


def uses_onednn() -> bool:
    """Whether a graph's convolutions on a CPU are oneDNN's. TensorFlow decides by the processor."""
    return bool(_pywrap_util_port.IsMklEnabled())


def written_handles(graph: Graph) -> list[Any]:
    """The handles of the variables that a traced function may assign, also within its loops and branches."""

    def writes(op: Any, handle: Tensor) -> bool:
        return handle in auto_control_deps_utils.get_read_write_resource_inputs(op)[1]

    return [outer for outer, inner in graph.captures if any(writes(op, inner) for op in inner.consumers())]


def needs_xla_trace(shapes: Sequence[Sequence[int | None]], plain: Graph) -> bool:
    """XLA needs bounds for a recurrent layer's loop. The `plain` trace has them only on Keras 3, with fixed shapes, and
    unless the gradient goes on to the layer's input."""
    names = (node.name for function in plain.as_graph_def().library.function for node in function.node_def)
    return not KERAS_3 or any(None in shape for shape in shapes) or any("_grad/TensorListReserve" in n for n in names)
