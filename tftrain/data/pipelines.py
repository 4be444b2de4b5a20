"""What a `tf.data` pipeline's structure says about repeating it."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Graph

MAX_CHECKPOINT_BYTES = 16 << 20


def operations(graph: Graph) -> Iterator[Any]:
    """The nodes of a traced graph, and of the functions and loops that it calls."""
    definition = graph.as_graph_def()
    yield from definition.node
    for function in definition.library.function:
        yield from function.node_def


def draws_without_state(node: Any) -> bool:
    """Whether a node is a random operation whose position nothing can save, like `tf.random.normal`."""
    return "seed" in node.attr and "seed2" in node.attr and not node.op.startswith("Cudnn")


def on_demand(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Python code in a pipeline may draw from the global generators, so it must not run while the feed is paused."""
    if not any("PyFunc" in node.op for node in _nodes(dataset)):
        return dataset
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False
    return compat.without_last_prefetch(dataset).with_options(options)


def suits_checkpoints(dataset: tf.data.Dataset) -> bool:
    """Whether a checkpoint of its iterator can hold all of its state, and may be small."""
    stages = list(compat.dataset_stages(dataset))
    unsaved = ("PyFunc", "Assign", "Rng", "ResourceScatter", "TableInsert", "Cache", "Shuffle", "RandomDataset")
    has_state = any(draws_without_state(n) or any(part in n.op for part in unsaved) for n in _nodes(dataset))
    captured = [tensor for _, _, graphs in stages for graph in graphs for tensor in graph.external_captures]
    hides_stages = any(tensor.dtype == tf.variant for tensor in captured)
    is_large = any("Cache" in kind for kind, _, _ in stages)
    is_large |= compat.shuffle_buffer_bytes(dataset) > MAX_CHECKPOINT_BYTES
    return not (has_state or hides_stages or is_large)


def shuffles(dataset: tf.data.Dataset) -> int:
    return sum("Shuffle" in kind or "Random" in kind for kind, _, _ in compat.dataset_stages(dataset))


def _nodes(dataset: tf.data.Dataset) -> Iterator[Any]:
    return (node for _, _, graphs in compat.dataset_stages(dataset) for graph in graphs for node in operations(graph))


def why_inexact(dataset: tf.data.Dataset) -> str | None:
    seed_it = "Give it a seed, or call keras.utils.set_random_seed before building the Dataset"
    for kind, unseeded, graphs in compat.dataset_stages(dataset):
        if unseeded:
            return f"its {kind} has no seed. {seed_it}"
        for node in (node for graph in graphs for node in operations(graph) if draws_without_state(node)):
            if node.attr["seed"].i == node.attr["seed2"].i == 0:
                return f"its {kind} calls {node.op} with no seed. {seed_it}"
            if "Parallel" in kind and not compat.ops_are_deterministic():
                return (
                    f"its {kind} calls {node.op} from several threads. Use stateless random operations, or "
                    "call tf.config.experimental.enable_op_determinism()"
                )
    return None
