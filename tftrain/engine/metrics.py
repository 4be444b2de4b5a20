"""Every form of `metrics=`, resolved against the model's outputs when the first step is traced."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tftrain import compat, history
from tftrain.arguments import describe
from tftrain.compat import keras
from tftrain.engine import outputs

SCOPE = "tftrain_metrics"
_TOP_K = re.compile(r"top_?([1-9]\d*)(_acc|_accuracy)?")
_BY_SHAPE = {"accuracy": "Accuracy", "acc": "Accuracy", "crossentropy": "Crossentropy", "ce": "Crossentropy"}


class _Entry(NamedTuple):
    name: str
    output: str | None  # None: the function gets all targets and outputs, as the loss does.
    metric: Any
    function: Any
    weighted: bool


class Metrics:
    def __init__(self, models: dict[str, Any], plain: Any, weighted: Any, whole_functions: bool) -> None:
        self._models, self._whole_functions = models, whole_functions
        self._given = {"metrics": _checked(plain), "weighted_metrics": _checked(weighted)}
        self._entries: list[_Entry] = []
        self.wanted = any(tf.nest.flatten(given) for given in self._given.values())

    def update(self, y: Any, prediction: Any, sample_weight: Any, masks: Mapping[str, Any]) -> None:
        named = outputs.named_outputs(self._models[""], prediction)
        if not self._entries:
            with tf.init_scope(), compat.plain_variables():
                self._entries = self._build(y, named)
        for entry in self._entries:
            target, output, weight = y, prediction, sample_weight if entry.weighted else None
            if entry.output is not None:
                output = named[entry.output]
                if len(named) > 1 or entry.function is None:
                    target = outputs.per_output("y", y, named)[entry.output]
                weight = outputs.per_output("sample_weight", weight, named)[entry.output]
            with tf.name_scope(SCOPE):
                _update(entry, target, output, weight, masks.get(entry.output or ""))

    def objects(self) -> dict[str, Any]:
        """Ours, and those that the models' layers update themselves."""
        own = {metric.name: metric for model in self._models.values() for metric in compat.layer_metrics(model)}
        return {**own, **{entry.name: entry.metric for entry in self._entries}}

    def results(self, written: Sequence[Any]) -> dict[str, Any]:
        """Of the metrics that a step feeds, given the variables that it writes."""
        results: dict[str, Any] = {}
        fed = set(map(id, written))
        for name, metric in self.objects().items():
            if any(id(compat.copies(variable)[0]) in fed for variable in metric.variables):
                result = metric.result()
                results.update(result if isinstance(result, Mapping) else {name: result})
        return results

    def mode(self, name: str) -> str | None:
        """Whether a logged value is best at its "min" or "max", if that can be told."""
        name = name.removeprefix("val_")
        for given in tf.nest.flatten(self._given):
            if isinstance(given, keras.metrics.Metric) and f"_{name}".endswith(f"_{given.name}"):
                mode = history.guess_mode(type(given).__name__) or compat.metric_mode(given)
                return mode or history.guess_mode(name)
        return "max" if _TOP_K.fullmatch(name) else history.guess_mode(name)

    def _build(self, y: Any, named: dict[str, Any]) -> list[_Entry]:
        entries: list[_Entry] = []
        for what, given in self._given.items():
            for output, spec in self._assign(what, given, named):
                target = outputs.per_output("y", y, named)[output] if output and isinstance(spec, str) else None
                name, metric, function = _make(spec, target, named.get(output or ""))
                if any(metric is entry.metric for entry in entries) or (
                    metric.variables and compat.is_distributed(metric.variables[0])
                ):
                    metric = type(metric).from_config(metric.get_config())
                metric.reset_state()
                prefix = f"{output}_" if output is not None and len(named) > 1 else ""
                taken = ["loss", "learning_rate", *(entry.name for entry in entries)]
                if prefix + name in taken and what == "weighted_metrics":
                    name = f"weighted_{name}"
                if prefix + name in taken:
                    raise ValueError(f"Two logged values are named {prefix + name!r}. Rename one of the {what}.")
                entries.append(_Entry(prefix + name, output, metric, function, what == "weighted_metrics"))
        return entries

    def _assign(self, what: str, given: Any, named: dict[str, Any]) -> list[tuple[str | None, Any]]:
        if isinstance(given, Mapping) or any(isinstance(item, (list, tuple)) for item in given):
            table = outputs.per_output(what, given, named)
            return [(name, spec) for name in named for spec in tf.nest.flatten(table[name]) if spec is not None]
        whole = [spec for spec in given if self._whole_functions and len(named) > 1 and _is_users_function(spec)]
        each = [spec for spec in given if spec is not None and spec not in whole]
        return [*((None, spec) for spec in whole), *((name, spec) for name in named for spec in each)]


def as_floats(results: Mapping[str, Any]) -> dict[str, float]:
    """A metric with one value a class is logged as name_0, name_1 and so on."""
    logs = {}
    for name, result in results.items():
        values = np.ravel(result).tolist()
        for index, value in enumerate(values):
            logs[name if len(values) == 1 else f"{name}_{index}"] = float(value)
    return logs


def _checked(given: Any) -> Any:
    if not isinstance(given, (Mapping, list, tuple)):
        given = [] if given is None else [given]
    for spec in tf.nest.flatten(given):
        if isinstance(spec, str):
            if spec not in _BY_SHAPE and not _TOP_K.fullmatch(spec):
                _by_name(spec)
        elif spec is not None and (not callable(spec) or isinstance(spec, type)):
            raise TypeError(f"A metric must be a Keras metric, a name or a function; got {describe(spec)}.")
    return given


def _by_name(name: str) -> Any:
    try:
        found = keras.metrics.get(name)
    except (ValueError, TypeError):
        found = None
    if not callable(found):  # Keras 2 hands an unknown name back.
        raise ValueError(f"{name!r} is not the name of a Keras metric, nor 'top1', 'top5' or such.")
    return found


def _is_users_function(spec: Any) -> bool:
    return callable(spec) and not isinstance(spec, keras.metrics.Metric) and not outputs.is_keras_function(spec)


def _make(spec: Any, y: Any, prediction: Any) -> tuple[str, Any, Any]:
    """The logged name, the Keras metric that keeps the sums, and the function that feeds it, if any."""
    name = getattr(spec, "name", None) or getattr(spec, "__name__", type(spec).__name__).strip("<>")
    if isinstance(spec, str):
        if y is None:
            raise ValueError(f"The metric {spec!r} needs targets, but the batch has none for it.")
        name, spec = spec, _by_shape(spec, y, prediction) or _by_name(spec)
    if isinstance(spec, keras.metrics.Metric):
        return name, spec, None
    return name, keras.metrics.Mean(), spec


def _by_shape(name: str, y: Any, prediction: Any) -> Any:
    binary = prediction.shape.rank == 1 or prediction.shape[-1] == 1
    sparse = y.shape.rank < prediction.shape.rank or y.shape[-1] == 1
    if top := _TOP_K.fullmatch(name):
        return getattr(keras.metrics, f"{'Sparse' * sparse}TopKCategoricalAccuracy")(k=int(top[1]))
    if name in _BY_SHAPE:
        kind = "Binary" if binary else f"{'Sparse' * sparse}Categorical"
        return getattr(keras.metrics, kind + _BY_SHAPE[name])()
    return None


def _update(entry: _Entry, y: Any, prediction: Any, weight: Any, mask: Any) -> None:
    if mask is not None:
        mask = tf.cast(mask, tf.float32)
        weight = mask if weight is None else outputs.spread(weight, mask) * mask
    if not _is_users_function(entry.function):
        y, prediction = outputs.align(y, prediction)
        if "SparseTopK" in type(entry.metric).__name__ and y.shape.rank == prediction.shape.rank:
            y = y[..., 0]
    if entry.function is None:
        extra = {} if weight is None else {"sample_weight": weight}
        compat.autograph(entry.metric.update_state)(y, prediction, **extra)
        return
    values = tf.cast(compat.autograph(entry.function)(y, prediction), tf.float32)
    if values.shape.rank == 0:  # The mean of a batch counts once for each of its samples.
        if entry.weighted and weight is not None:
            raise ValueError(f"The weighted metric {entry.name!r} returns a scalar. Return one value a sample.")
        first = tf.nest.flatten(prediction)[0]
        weight = tf.cast(tf.shape(first)[0], tf.float32) if first.shape.rank else None
    elif weight is not None:
        weight = None if mask is not None and mask.shape.rank > values.shape.rank else outputs.spread(weight, values)
    entry.metric.update_state(values, sample_weight=weight)
