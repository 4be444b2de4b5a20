"""What is being trained: the models, optimizers and metrics, and the variables that they own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tftrain import compat
from tftrain.compat import keras
from tftrain.engine.metrics import Metrics
from tftrain.engine.replicas import Replicas
from tftrain.engine.steps import Steps
from tftrain.engine.updates import Updater


class Setup:
    def __init__(self, steps: Steps, models: dict[str, Any], metrics: Metrics, replicas: Replicas) -> None:
        """The main model and its updater go by the name ""."""
        self.steps, self.models, self.metrics, self.replicas = steps, models, metrics, replicas
        self.model = models[""]
        self.updaters = steps._updaters
        self.overridden = steps._overrides

    def uses_models_step(self, training: bool) -> bool:
        ours, theirs = ("train_step", "train_step") if training else ("val_step", "test_step")
        return compat.overrides(self.model, theirs) and not self.overridden(ours)

    def needs_targets(self) -> bool:
        loss = self.steps._loss
        custom = self.overridden("train_step") or self.overridden("compute_loss")
        own = self.uses_models_step(training=True) or compat.overrides(self.model, "compute_loss")
        return loss is not None and not (loss.is_output or custom or own)

    def steps_log_alike(self) -> bool:
        """Whether validation is sure to log the names that training does."""
        custom = self.overridden("train_step") or self.overridden("val_step")
        return not custom and not any(map(self.uses_models_step, (True, False)))

    def layers(self) -> list[Any]:
        return _unique([layer for model in self.models.values() for layer in compat.all_layers(model)])

    def weights(self) -> list[Any]:
        """Of all models, in an order that freezing does not change."""
        found = [weight for model in self.models.values() for weight in compat.stable_weights(model)]
        return [weight for weight in _unique(found) if not compat.is_table(weight)]

    def trainable(self) -> list[int]:
        """The positions of the trainable weights in `weights()`."""
        trainable = {id(weight) for model in self.models.values() for weight in model.trainable_weights}
        return [position for position, weight in enumerate(self.weights()) if id(weight) in trainable]

    def random_states(self) -> list[Any]:
        with self.replicas.scope():
            return _unique([state for model in self.models.values() for state in compat.random_states(model)])

    def metric_objects(self) -> list[Any]:
        return _unique([*self.metrics.objects().values(), *self.model.metrics])

    def metric_variables(self) -> list[Any]:
        return _unique([variable for metric in self.metric_objects() for variable in metric.variables])

    def uses_float16(self) -> bool:
        return any(layer.dtype_policy.name == "mixed_float16" for layer in self.layers())

    def float_dtype(self) -> str:
        """What float64 data becomes: it stays only for a float64 model."""
        return "float64" if any(layer.dtype == "float64" for layer in self.layers()) else keras.backend.floatx()

    def cover(self, updater: Updater, variables: Sequence[Any]) -> None:
        weights = self.weights()
        known = set(map(id, weights))
        if strangers := [compat.variable_name(variable) for variable in variables if id(variable) not in known]:
            raise ValueError(
                f"The step trains {', '.join(strangers)}, which no known model holds, so a resume would lose "
                "it. Pass its model or layer to register()."
            )
        updater.cover(variables, weights)


def _unique(items: Sequence[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())
