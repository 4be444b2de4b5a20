"""Keras's metrics: their directions, copies of them, and those that a model holds."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from tftrain.compat.types import Metric, Model
from tftrain.compat.variables import is_variable, read, write
from tftrain.compat.version import KERAS_3, keras


def metric_mode(metric: Metric) -> str | None:
    if type(metric).__name__ == "MeanMetricWrapper":
        return None  # Its direction is a default, not knowledge of the function inside.
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


def loss_trackers(model: Model) -> list[Any]:
    """The metrics in which a compiled model averages its loss and the parts of it."""
    parts = list(getattr(getattr(model, "_compile_loss" if KERAS_3 else "compiled_loss", None), "metrics", []))
    return [tracker for tracker in (getattr(model, "_loss_tracker", None), *parts) if tracker is not None]


def layer_metrics(model: Model) -> list[Any]:
    """The metrics that a model or its layers update themselves, without those of `compile`."""
    container = getattr(model, "_compile_metrics" if KERAS_3 else "compiled_metrics", None)
    compiled = {id(metric) for metric in (container, *getattr(container, "metrics", []), *loss_trackers(model))}
    return [metric for metric in model.metrics if id(metric) not in compiled]


def copy_metric(metric: Metric, name: str | None = None) -> Any:
    """The same metric with variables of its own. `from_config` would lose what `get_config` leaves out."""
    twin = metric.__new__(type(metric))
    keras.metrics.Metric.__init__(twin, name=name or metric.name, dtype=metric.dtype)
    copied: dict[int, Any] = {}

    def copy(value: Any) -> Any:
        if isinstance(value, keras.metrics.Metric) and id(value) not in copied:
            copied[id(value)] = copy_metric(value)
        elif is_variable(value) and id(value) not in copied:
            like = {"shape": value.shape, "dtype": read(value).dtype.name}
            copied[id(value)] = twin.add_weight(name=f"copy_{len(copied)}", initializer="zeros", **like)
            write(copied[id(value)], read(value))
        elif isinstance(value, Mapping):
            return {key: copy(item) for key, item in value.items()}
        elif isinstance(value, list) or type(value) is tuple:
            return (list if isinstance(value, list) else tuple)(map(copy, value))
        return copied.get(id(value), value.copy() if isinstance(value, np.ndarray) else value)

    for attribute, value in users_attributes(metric).items():
        setattr(twin, attribute, copy(value))
    return twin


def users_attributes(metric: Metric) -> dict[str, Any]:
    """Those that are not the base class's."""
    return {name: v for name, v in vars(metric).items() if name not in _base_attributes() and name[:6] != "_self_"}


@functools.cache
def _base_attributes() -> frozenset[str]:
    class Bare(keras.metrics.Metric):
        update_state = result = lambda self: None

    return frozenset(vars(Bare(name="bare"))) | {"_obj_reference_counts_dict"}
