"""Every difference between Keras 2 and 3, and every use of a private name of Keras or TensorFlow."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import resource_variable_ops

if tf.keras.Model.__module__.startswith("keras.src.models.model"):
    # tf.keras switches Keras 3 to TensorFlow only when it is the first to import it.
    import keras

    if keras.backend.backend() != "tensorflow":
        raise ImportError(
            f"tftrain needs Keras's TensorFlow backend, but the backend is {keras.backend.backend()!r}. "
            "Set KERAS_BACKEND=tensorflow before importing Keras."
        )
    KERAS_3 = True
    KERAS_VERSION = keras.__version__
else:
    keras = tf.keras
    KERAS_3 = False
    KERAS_VERSION = ".".join(tf.__version__.split(".")[:3])

# Variables


def tf_variable(variable: Any) -> Any:
    """The `tf.Variable` that stores a Keras variable."""
    if KERAS_3 and isinstance(variable, keras.Variable):
        return variable._value
    # Keras 2 wraps mixed-precision variables. Asking a distributed one for an attribute that it lacks
    # would start an exchange between the workers, so getattr and hasattr are avoided in this section.
    return vars(variable).get("_variable", variable)


def variable_name(variable: Any) -> str:
    if KERAS_3 and isinstance(variable, keras.Variable):
        return str(variable.path)
    return "table" if is_table(variable) else str(variable.name).removesuffix(":0")


def copies(variable: Any) -> Sequence[Any]:
    """A variable's copy on each local replica. Reading one needs no other worker."""
    variable = tf_variable(variable)
    return vars(variable).get("_values") or (variable,)


def read(variable: Any) -> np.ndarray:
    if is_table(variable):
        return np.asarray(keras.backend.get_value(variable.get_tensors()[0]))
    return np.asarray(copies(variable)[0].numpy())


def write(variable: Any, value: Any) -> None:
    if is_table(variable):
        variable.set_weights([value])
        return
    for replica_copy in copies(variable):
        replica_copy.assign(tf.cast(value, replica_copy.dtype), read_value=False)


def is_table(weight: Any) -> bool:
    """Keras 2 lists a lookup layer's vocabulary among its weights."""
    return hasattr(type(weight), "get_tensors")


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def learned_weights(layer: Any) -> list[Any]:
    """The weights, without the sublayers', that are trainable when the layer is."""
    return list(layer._trainable_variables if KERAS_3 else layer._trainable_weights)


def own_weights(layer: Any) -> list[Any]:
    """A layer's weights without its sublayers', in an order that freezing does not change."""
    return [
        *learned_weights(layer),
        *(layer._non_trainable_variables if KERAS_3 else layer._non_trainable_weights),
    ]


def stable_weights(layer: Any) -> list[Any]:
    """All weights under a layer, in an order that is the same on Keras 2 and 3 whatever is frozen."""
    found: dict[int, Any] = {}

    def visit(current: Any) -> None:
        if not isinstance(current, keras.metrics.Metric):
            found.update({id(weight): weight for weight in own_weights(current)})
            for child in current._flatten_layers(include_self=False, recursive=False):
                visit(child)

    visit(layer)
    return list(found.values())


def set_trainable_alone(layer: Any, trainable: bool) -> None:
    """Set `trainable` without passing it on to the sublayers."""
    layer._trainable = trainable
    if KERAS_3:
        for variable in layer._trainable_variables:
            variable.trainable = trainable


def untracked_variables(model: Any) -> list[str]:
    """Names of raw `tf.Variable`s on layers, which Keras 3 neither trains nor saves."""
    if not KERAS_3:
        return []
    tracked = {id(tf_variable(variable)) for variable in model.variables}
    return [
        f"{layer.name}.{name}"
        for layer in all_layers(model)
        for name, held in vars(layer).items()
        if not name.startswith("_self_")
        for value in (held.values() if isinstance(held, dict) else held if isinstance(held, list) else [held])
        if isinstance(value, tf.Variable) and id(value) not in tracked
    ]


@contextlib.contextmanager
def plain_variables() -> Iterator[None]:
    """Variables made here are not distributed, even inside a strategy's scope."""

    def create(_: Any, initial_value: Any, dtype: Any = None, name: Any = None, **rest: Any) -> Any:
        return resource_variable_ops.ResourceVariable(initial_value, trainable=False, dtype=dtype, name=name)

    with tf.variable_creator_scope(create):
        yield


# Random state


def random_states(model: Any) -> list[Any]:
    """The variables behind dropout and other random layers."""
    layers = all_layers(model)
    if KERAS_3:
        return [seeds.state for layer in layers for seeds in layer._seed_generators]
    states = [held.state for layer in layers for held in vars(layer).values() if isinstance(held, tf.random.Generator)]
    for layer in layers:
        generator = getattr(layer, "_random_generator", None)
        if generator is None or generator._rng_type == "stateless" or not _draws_numbers(layer):
            continue
        if generator._rng_type != "stateful":  # The default keeps its state where nothing can save it.
            generator._rng_type, generator._built = "stateful", False
        generator._maybe_init()
        states.append(generator._generator.state)
    return states


def _draws_numbers(layer: Any) -> bool:
    rates = [getattr(layer, name) for name in ("dropout", "recurrent_dropout") if hasattr(layer, name)]
    return not rates or any(rates)


def seed_state(state: Any, seed: int) -> None:
    """Keras 3 keeps (seed, counter); Keras 2 keeps (counter, counter, key)."""
    write(state, np.array([seed % 2**31, 0] if KERAS_3 else [0, 0, seed], np.int64))


def shift_seeds(states: Sequence[Any], replica_ids: Sequence[int], sign: int) -> None:
    """Move each replica's seeds apart, or back. Keras 2's generators tell replicas apart themselves."""
    for state in states if KERAS_3 else ():
        for replica, replica_copy in zip(replica_ids, copies(state), strict=True):
            shift = tf.constant([sign * replica * 7919, 0], tf.int64)
            replica_copy.assign(tf.cast(tf.cast(replica_copy, tf.int64) + shift, replica_copy.dtype))


@contextlib.contextmanager
def tf_seed(seed: int) -> Iterator[None]:
    """Set TensorFlow's global seed for a while. `tf.random.set_seed` would discard the compiled steps."""
    current = context.context()
    before = current._seed, getattr(current, "_rng", None)
    current._seed, current._rng = seed, random.Random(seed)
    try:
        yield
    finally:
        current._seed, current._rng = before


def tf_global_seed() -> int | None:
    return context.global_seed()


def dataset_stages(dataset: Any) -> Iterator[tuple[str, bool, list[Any]]]:
    """For each stage of a pipeline: its kind, whether it lacks a seed that it needs, and its graphs."""
    seeds = [getattr(dataset, name, None) for name in ("_seed", "_seed2")]
    unseeded = all(seed is not None and int(seed) == 0 for seed in seeds)
    graphs = [wrapper.function.graph for wrapper in dataset._functions()]
    yield type(dataset).__name__.lstrip("_"), unseeded, graphs
    for source in dataset._inputs():
        yield from dataset_stages(source)


def ops_are_deterministic() -> bool:
    from tensorflow.python.framework import config

    return bool(config.is_op_determinism_enabled())


# Tracing


def autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a user's function use Python's `if` and `for` on tensors, without converting our own code."""
    if tf.executing_eagerly():
        return function
    from tensorflow.python.autograph.core import ag_ctx

    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return tf.__internal__.autograph.tf_convert(function, enabled)


def comes_from_logits(prediction: Any) -> bool:
    """Keras marks what its softmax and sigmoid return."""
    return hasattr(prediction, "_keras_logits")


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


# Models


def is_built(model: Any) -> bool:
    return bool(model.built) and (not KERAS_3 or all(layer.built for layer in model.layers))


def overrides(model: Any, method: str) -> bool:
    """Whether a model has its own version of one of `keras.Model`'s methods."""
    return method in vars(model) or getattr(type(model), method) is not getattr(keras.Model, method)


def compiled_settings(model: Any) -> dict[str, Any]:
    """The loss, loss weights and metrics that were given to `compile`."""
    losses = getattr(model, "_compile_loss" if KERAS_3 else "compiled_loss", None)
    metrics = getattr(model, "_compile_metrics" if KERAS_3 else "compiled_metrics", None)
    return {
        "loss": getattr(losses, "_user_loss" if KERAS_3 else "_user_losses", None),
        "loss_weights": getattr(losses, "_user_loss_weights", None),
        "metrics": getattr(metrics, "_user_metrics", None),
        "weighted_metrics": getattr(metrics, "_user_weighted_metrics", None),
    }


def layer_metrics(model: Any) -> list[Any]:
    """The metrics that a model or its layers update themselves, without those of `compile`."""
    compiled: list[Any] = []
    if KERAS_3:
        compiled = [getattr(model, name, None) for name in ("_loss_tracker", "_compile_metrics")]
        compiled += getattr(getattr(model, "_compile_loss", None), "metrics", [])
    else:
        for container in (model.compiled_loss, model.compiled_metrics):
            compiled += getattr(container, "metrics", [])
    return [metric for metric in model.metrics if not any(metric is other for other in compiled)]


def model_loss(model: Any, x: Any, y: Any, prediction: Any, sample_weight: Any, training: bool) -> Any:
    if KERAS_3 and hasattr(model, "_compute_loss"):  # It passes `training` only to a method that takes it.
        return model._compute_loss(x=x, y=y, y_pred=prediction, sample_weight=sample_weight, training=training)
    return autograph(model.compute_loss)(x, y, prediction, sample_weight)


def strategy_of(model: Any) -> Any:
    """The strategy in whose scope the model was built, or None."""
    built_in = [getattr(tf_variable(weight), "_distribute_strategy", None) for weight in stable_weights(model)]
    for strategy in built_in[:1] or [model.distribute_strategy]:
        if strategy is not None and type(strategy).__name__ != "_DefaultDistributionStrategy":
            return strategy
    return None


# Losses and metrics


def unreduced(loss: Any) -> Any:
    """A Keras loss that returns one value a sample, whatever the strategy."""
    twin = copy.copy(loss)
    twin.reduction = "none"
    return twin


def metric_mode(metric: Any) -> str | None:
    if type(metric).__name__ == "MeanMetricWrapper":
        return None  # Its direction is a default, not knowledge of the function inside.
    return {"up": "max", "down": "min"}.get(getattr(metric, "_direction", ""))


# Optimizers


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "apply_gradients") and not isinstance(value, type)


def inner_optimizer(optimizer: Any) -> Any:
    return getattr(optimizer, "inner_optimizer", optimizer)


def _is_legacy(optimizer: Any) -> bool:
    """The optimizers of TensorFlow 2.10, later kept as `optimizers.legacy`."""
    return hasattr(optimizer, "_hyper")


def build_optimizer(optimizer: Any, variables: Sequence[Any]) -> None:
    if _is_legacy(optimizer):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(list(variables))


def optimizer_is_built(optimizer: Any) -> bool:
    if _is_legacy(optimizer):
        return bool(optimizer._slots) or optimizer._iterations is not None
    return bool(optimizer.built if KERAS_3 else getattr(optimizer, "_built", False))


def optimizer_knows(optimizer: Any, variable: Any) -> bool:
    if _is_legacy(optimizer):
        return not optimizer._slots or getattr(variable, "_unique_id", None) in optimizer._slots
    known = optimizer._trainable_variables_indices if KERAS_3 else optimizer._index_dict
    return optimizer._var_key(variable) in known


def optimizer_variables(optimizer: Any) -> list[Any]:
    """All of an optimizer's state but its rate, which only Keras 3 lists."""
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    rate = None if _is_legacy(optimizer) else optimizer._learning_rate
    return [variable for variable in variables if variable is not rate]


def rate_source(optimizer: Any) -> Any:
    """An optimizer's rate: a variable, a `LearningRateSchedule` or a function."""
    if _is_legacy(optimizer):
        optimizer._create_hypers()
        return optimizer._hyper["learning_rate"]
    return optimizer._learning_rate


def clone_optimizer(optimizer: Any, same_rate: bool = False) -> Any:
    """An unused optimizer with the same settings. Unless `same_rate`, its rate is a variable to be set."""
    rate = rate_source(optimizer) if same_rate else 1.0
    rate = rate if callable(rate) or isinstance(rate, float) else float(read(rate))
    twin = type(optimizer).from_config({**optimizer.get_config(), "learning_rate": rate})
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        for spelling in (name, name.replace("_pattern", "_names")):
            if hasattr(optimizer, spelling):
                setattr(twin, spelling, getattr(optimizer, spelling))
    return twin


def move_into_scope(optimizer: Any) -> None:
    """Make an unused optimizer's variables anew in the current scope. The user's reference stays valid."""
    inner = inner_optimizer(optimizer)
    vars(inner).update(vars(clone_optimizer(inner, same_rate=True)))
    if inner is not optimizer:
        settings = {name: getattr(optimizer, name) for name in ("initial_scale", "dynamic_growth_steps")}
        vars(optimizer).update(vars(type(optimizer)(inner, **settings)))


def is_distributed(variable: Any) -> bool:
    return isinstance(tf_variable(variable), tf.distribute.DistributedValues)


def apply_reduced(optimizer: Any, pairs: list[tuple[Any, Any]]) -> None:
    """Apply gradients that are already summed over the replicas."""
    if _is_legacy(optimizer):
        optimizer.apply_gradients(pairs, experimental_aggregate_gradients=False)
    elif not KERAS_3:
        optimizer.apply_gradients(pairs, skip_gradients_aggregation=True)
    else:
        optimizer.apply_gradients(pairs)


@contextlib.contextmanager
def no_aggregation(optimizers: Sequence[Any]) -> Iterator[None]:
    """Keras 3 has no argument to skip its own sum over the replicas."""
    for optimizer in optimizers:
        vars(optimizer)["_all_reduce_sum_gradients"] = list
    try:
        yield
    finally:
        for optimizer in optimizers:
            del vars(optimizer)["_all_reduce_sum_gradients"]


def averages(optimizer: Any) -> list[Any]:
    """The moving averages of `use_ema`, in the order in which the optimizer was built."""
    return list(optimizer._model_variables_moving_average) if getattr(optimizer, "use_ema", False) else []


def optimizer_position(optimizer: Any, variable: Any) -> int:
    known = optimizer._trainable_variables_indices if KERAS_3 else optimizer._index_dict
    return int(known[optimizer._var_key(variable)])


def loss_scale_settings(optimizer: Any) -> tuple[float, int | None] | None:
    """A `LossScaleOptimizer`'s first scale, and the steps after which it doubles if it is dynamic."""
    if inner_optimizer(optimizer) is optimizer:
        return None
    return float(optimizer.initial_scale), optimizer.dynamic_growth_steps


def loss_scale_variables(optimizer: Any, variables: Sequence[Any]) -> tuple[Any, Any] | None:
    """A dynamic `LossScaleOptimizer`'s own scale and counter."""
    if inner_optimizer(optimizer) is optimizer or optimizer.dynamic_growth_steps is None:
        return None
    if not KERAS_3:
        return optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter
    if not optimizer.built:
        optimizer.build(list(variables))
    return optimizer.dynamic_scale, optimizer.step_counter


# Callbacks


def overrides_hook(callback: Any, hook: str) -> bool:
    method = getattr(callback, hook, None)
    if method is None or getattr(method, "__func__", None) is getattr(keras.callbacks.Callback, hook):
        return False
    if type(callback) is keras.callbacks.ModelCheckpoint and "batch" in hook:
        return bool(callback.save_freq != "epoch")
    return True


def settle_mode(callback: Any, mode: str | None) -> bool:
    """Tell a Keras callback in "auto" mode its direction. False if it needs one and there is none."""
    if getattr(callback, "mode", "auto") != "auto":
        return True
    if getattr(callback, "monitor_op", None) is None:
        callback.mode = mode or "auto"
        return mode is not None
    # Keras 2 has already guessed from the name, and takes every name it does not know to be a loss.
    if mode == "max" and callback.monitor_op(0, 1):
        if hasattr(callback, "mode"):
            callback.mode = "max"
        else:
            callback.monitor_op = np.greater
            if hasattr(callback, "min_delta"):
                callback.min_delta = abs(callback.min_delta)
        if getattr(callback, "best", None) == np.inf:
            callback.best = -np.inf
    return True


@contextlib.contextmanager
def early_restore_deferred(model: Any, deferred: list[Any]) -> Iterator[None]:
    """Older Keras 2 restores the best weights in `on_epoch_end`, before that epoch's weights are saved."""
    vars(model)["set_weights"] = deferred.append
    try:
        yield
    finally:
        del vars(model)["set_weights"]


# The fields that make up the state of Keras's own callbacks.
CALLBACK_FIELDS = {
    keras.callbacks.EarlyStopping: ("wait", "stopped_epoch", "best", "best_weights", "best_epoch"),
    keras.callbacks.ReduceLROnPlateau: ("wait", "best", "cooldown_counter"),
    keras.callbacks.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    keras.callbacks.TensorBoard: ("_global_train_batch",),
}
