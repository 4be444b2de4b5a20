"""How to run a step. The choice reads the graph, the shapes and the device, never a clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tftrain.compat.types import Graph
from tftrain.data.batches import Form, Shape
from tftrain.data.pipelines import draws_without_state, operations
from tftrain.engine import metrics
from tftrain.engine.replicas import Replicas

GRAPH, XLA_STEP, XLA_LOOP, EAGER = "graph", "xla_step", "xla_loop", "eager"
MAX_XLA_FORMS = 3

_CONVOLUTIONS = ("Conv", "DepthwiseConv")
# XLA lacks these, or drops them without a word.
_NOT_IN_XLA = ("PyFunc", "EagerPyFunc", "Print", "CheckNumerics", "Lookup", "String", "Ragged", "Write", "DenseTo")
_CHECKS_OF_KERAS = ("SparseSoftmaxCrossEntropyWithLogits", "assert_broadcastable", metrics.SCOPE)


@dataclass
class Plan:
    """It is saved with the state, because XLA and plain graphs round differently."""

    decided_for: str
    mode: str | None = None
    reason: str = ""
    shapes: dict[str, list[Shape]] = field(default_factory=dict)  # What each kind of batch is traced for.
    xla_forms: list[str] = field(default_factory=list)  # The exact shapes that XLA compiles for.
    careful: bool = False  # Whether the guard checks each update, because gradients have been huge.

    def describe(self) -> str | None:
        return self.mode and f"{self.mode}: {self.reason}"

    def shapes_for(self, form: Form) -> tuple[list[Shape], bool]:
        """The shapes to trace for, with None for each axis that has varied; and whether one just did."""
        kind = repr((form.layout, list(map(str, form.dtypes)), list(map(len, form.shapes))))
        known = self.shapes.get(kind) or [shape and (None, *shape[1:]) for shape in form.shapes]
        self.shapes[kind] = [
            tuple(old if old == new else None for old, new in zip(traced, shape, strict=True))
            for traced, shape in zip(known, form.shapes, strict=True)
        ]
        return self.shapes[kind], self.shapes[kind] != known

    def mode_for(self, form: Form, opens_pass: bool, forced: bool) -> str:
        """An odd batch, such as an epoch's short last one, is not worth a compilation."""
        if self.mode not in (XLA_STEP, XLA_LOOP):
            return self.mode or GRAPH
        key = repr((list(map(str, form.dtypes)), form.shapes))
        admits = (opens_pass or not self.xla_forms) and len(self.xla_forms) < MAX_XLA_FORMS
        if key not in self.xla_forms and admits:
            self.xla_forms.append(key)
        return self.mode if key in self.xla_forms else XLA_STEP if forced else GRAPH


def choose(graph: Graph, form: Form, replicas: Replicas, jit: bool | str, training: bool) -> tuple[str, str]:
    """A mode, and the reason for it."""
    device = replicas.device_type
    if jit in (False, "eager"):
        return EAGER if jit else GRAPH, f"jit={jit!r}"
    if replicas.strategy:
        return GRAPH, "XLA does not span replicas"
    if jit == "auto" and device == "CPU" and not training:
        return GRAPH, "validation is too small a part of a run to repay XLA's compilation"
    nodes = list(operations(graph))
    convolves = any(node.op.startswith(_CONVOLUTIONS) for node in nodes)
    # XLA's own loop makes a GPU wait for the host, and convolutions on a CPU many times slower.
    with_xla = XLA_STEP if device == "GPU" or convolves else XLA_LOOP
    if jit is True:
        return with_xla, "jit=True"
    obstacle = _obstacle(nodes, form, device)
    if obstacle is None and convolves and device == "CPU":
        obstacle = "convolutions are faster without XLA on a CPU"
    return (GRAPH, obstacle) if obstacle else (with_xla, "XLA suits this step")


def _obstacle(nodes: Sequence[Any], form: Form, device: str) -> str | None:
    if any(getattr(dtype, "kind", "O") == "O" for dtype in form.dtypes):
        return "the batch has text, ragged or sparse tensors"
    for node in nodes:
        if node.op.startswith(_NOT_IN_XLA) or (node.op.startswith("Cudnn") and device == "GPU"):
            return f"XLA does not run {node.op}"
        if draws_without_state(node):
            return f"XLA ignores the seed of {node.op}"
        if node.op == "Assert" and not any(name in node.name for name in _CHECKS_OF_KERAS):
            return "XLA skips assertions"
        looks_up = node.op == "ResourceGather" or (node.op == "GatherV2" and "ReadVariableOp" in node.input[0])
        if looks_up and device == "CPU":
            return "XLA hides embedding ids that are out of range, and makes sparse updates dense"
        if node.op.startswith("DepthwiseConv"):
            return "depthwise convolutions are faster without XLA"
    return None
