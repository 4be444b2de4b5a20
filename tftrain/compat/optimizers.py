"""The three families of optimizers: Keras 3's, Keras 2's, and the legacy ones of TensorFlow 2.10."""

import contextlib
import gc
import inspect
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tftrain.compat.patching import patched
from tftrain.compat.types import Optimizer, Tensor, Variable
from tftrain.compat.variables import copies, is_variable, read, serial_number, write
from tftrain.compat.version import KERAS_3, is_stock, keras

_MULTI = getattr(keras.optimizers, "MultiOptimizer", ())
# What an optimizer's base class keeps of its use. All its other attributes are settings.
_STATE = """built _built _lock _tracker _variables _iterations _distribution_strategy _tracked _learning_rate _hyper
_current_learning_rate _trainable_variables _trainable_variables_indices _hypers_created _slots _slot_names _weights
_deferred_slot_restorations _index_dict _sharded_variable_builders""".split()  # noqa: SIM905


def is_optimizer(value: Any) -> bool:
    return hasattr(value, "apply_gradients") and not isinstance(value, type)


def is_keras_optimizer(value: Any) -> bool:
    """Unlike `is_optimizer`, it asks the object nothing, and a `Trainer` does not pass."""
    return _base(type(value)) is not None


def _base(kind: type) -> Any:
    return next((base for base in reversed(kind.__mro__) if base.__name__ in ("Optimizer", "OptimizerV2")), None)


def is_multi(optimizer: Optimizer) -> bool:
    """Whether it is a `MultiOptimizer` that only passes gradients on. Any other subclass is called whole."""
    return isinstance(optimizer, _MULTI) and is_stock(optimizer.apply) and is_stock(optimizer.apply_gradients)


def inner_optimizer(optimizer: Optimizer) -> Any:
    """The optimizer without its `LossScaleOptimizer`."""
    scales = any(kind.__name__ in ("LossScaleOptimizer", "BaseLossScaleOptimizer") for kind in type(optimizer).__mro__)
    return optimizer.inner_optimizer if scales else optimizer


def members(optimizer: Optimizer, weights: Sequence[Variable] = ()) -> list[Any]:
    """The optimizers of a `MultiOptimizer`, with those that its function gives `weights`; else the one itself."""
    if not is_multi(optimizer):
        return [optimizer]
    for weight in weights:
        with contextlib.suppress(Exception):  # Keras asks only about trainable weights, and then says what is wrong.
            if is_optimizer(member := optimizer._optimizer_map(weight)) and member not in optimizer.optimizers:
                member.loss_scale_factor = optimizer.loss_scale_factor
                optimizer.optimizers.append(member)
    return list(optimizer.optimizers)


def member_for(optimizer: Optimizer, variable: Variable) -> Any:
    if not is_multi(optimizer):
        return optimizer
    return optimizer.optimizers[optimizer._var_to_optimizer_idx[optimizer._var_key(variable)]]


def is_legacy(optimizer: Optimizer) -> bool:
    """The optimizers of TensorFlow 2.10, later kept as `optimizers.legacy`."""
    return hasattr(optimizer, "_hyper")


def build_optimizer(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    if is_legacy(optimizer):
        optimizer._create_all_weights(variables)
    else:
        optimizer.build(list(variables))


def optimizer_is_built(optimizer: Optimizer) -> bool:
    if is_legacy(optimizer):
        with tf.init_scope():  # Merely reading its count makes that variable.
            return bool(optimizer._slots or (optimizer._iterations is not None and read(optimizer._iterations)))
    return bool(optimizer.built if KERAS_3 else getattr(optimizer, "_built", False))


def optimizer_knows(optimizer: Optimizer, variable: Variable) -> bool:
    if is_legacy(optimizer):
        return not optimizer._slots or getattr(variable, "_unique_id", None) in optimizer._slots
    known = optimizer._trainable_variables_indices if KERAS_3 else optimizer._index_dict
    return optimizer._var_key(variable) in known


def optimizer_variables(optimizer: Optimizer) -> list[Any]:
    """All of an optimizer's state but its rate, which only Keras 3 lists."""
    variables = optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    rate = None if is_legacy(optimizer) else optimizer._learning_rate
    return [variable for variable in variables if variable is not rate]


def unlisted_variables(optimizer: Optimizer) -> list[Any]:
    """Those that a subclass holds but does not list, such as the slots of an optimizer that it wraps."""
    found = []
    for value in _leaves(_settings(optimizer)):
        if is_optimizer(value):
            found += [*optimizer_variables(value), *unlisted_variables(value)]
        elif is_variable(value):
            found.append(value)
    listed = set(map(id, optimizer_variables(optimizer)))
    return [variable for variable in found if id(variable) not in listed]


def _leaves(value: object) -> list[Any]:
    """`tf.nest` would sort a dict's keys, which may be variables."""
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, (list, tuple)) else None
    return [value] if items is None else [leaf for item in items for leaf in _leaves(item)]


def step_counter(optimizer: Optimizer) -> Any:
    """The variable that a `LearningRateSchedule` is given. Keras 3's `iterations` may be derived from it."""
    return optimizer._iterations if KERAS_3 else optimizer.iterations


def updates_done(optimizer: Optimizer, further_steps: int = 0) -> Tensor:
    """Now, or once it has been given so many more gradients."""
    steps = copies(step_counter(optimizer))[0].read_value() + further_steps
    return steps // (getattr(optimizer, "gradient_accumulation_steps", None) or 1)


def optimizer_serial_number(optimizer: Any) -> int | None:
    """Its place among all that the process has made. A legacy optimizer makes no variable until it is used."""
    if not is_keras_optimizer(optimizer) or is_legacy(inner_optimizer(optimizer)):
        return None
    return serial_number(step_counter(inner_optimizer(optimizer)))


@contextlib.contextmanager
def first_rates() -> Iterator[dict[int, float]]:
    """By `id`, the rates that optimizers have now, or are made with meanwhile. Keras keeps no record of those."""
    base, rates = _base(keras.optimizers.Adam), {}
    name = "__init__" if KERAS_3 else "_build_learning_rate"
    alive = gc.get_objects()
    kinds = {kind for kind in set(map(type, alive)) if base in kind.__mro__}
    for value in alive:
        if type(value) in kinds and is_variable(rate := vars(value).get("_learning_rate")):
            rates[id(value)] = float(read(rate))
    del alive, value

    def noting(optimizer: Optimizer, *args: Any, **options: Any) -> Any:
        rate = options.get("learning_rate", args[0] if args else None)
        rates[id(optimizer)] = float(np.float32(rate)) if isinstance(rate, numbers.Real) else -1.0
        return original(optimizer, *args, **options)

    original: Any = getattr(base, name, None)
    with patched(base, **({name: noting} if original else {})):
        yield rates


def count_step(optimizer: Optimizer) -> None:
    write(step_counter(optimizer), copies(step_counter(optimizer))[0] + 1)


def rate_source(optimizer: Optimizer) -> Any:
    """An optimizer's rate: a variable, a `LearningRateSchedule` or a function."""
    if isinstance(optimizer, _MULTI) and not is_multi(optimizer):
        return lambda: float("nan")  # Its own variable means nothing, so nothing may claim to set it.
    if is_legacy(optimizer):
        optimizer._create_hypers()
        return optimizer._hyper["learning_rate"]
    return optimizer._learning_rate


def _settings(optimizer: Optimizer) -> dict[str, Any]:
    return {name: v for name, v in vars(optimizer).items() if name not in _STATE and not name.startswith("_self_")}


def copy_settings(optimizer: Optimizer, twin: Any) -> None:
    """Numbers such as `weight_decay`, which may have changed since the twin was made."""
    plain = (bool, int, float, type(None))
    clipping = ("_clipnorm_fn", "_clipvalue_fn", "_global_clipnorm_fn")  # A legacy one makes them of its numbers.
    vars(twin).update({name: v for name, v in _settings(optimizer).items() if isinstance(v, plain) or name in clipping})


def clone_optimizer(optimizer: Optimizer, same_rate: bool = False) -> Any:
    """An unused optimizer with the same settings. Unless `same_rate`, its rate is a variable to be set.

    `from_config` would lose what `get_config` leaves out, such as a subclass's arguments.
    """
    rate = rate_source(optimizer) if same_rate and not isinstance(optimizer, _MULTI) else 1.0
    rate = rate if callable(rate) or isinstance(rate, float) else float(read(rate))
    twin = object.__new__(type(optimizer))
    _base(type(optimizer)).__init__(twin, name="twin", **({"learning_rate": rate} if KERAS_3 else {}))
    if is_legacy(optimizer):
        twin._hyper.update(optimizer._hyper, learning_rate=rate)
    elif not KERAS_3:
        twin._learning_rate = twin._build_learning_rate(rate)
    clones: dict[int, Any] = {}

    def unused(value: Any) -> Any:
        if is_optimizer(value):
            return clones.get(id(value)) or clones.setdefault(id(value), clone_optimizer(value, True))
        if is_variable(value) and not value.trainable:
            return tf.Variable(read(value), trainable=False)
        if isinstance(value, (list, Mapping)) and any(is_variable(v) and not v.trainable for v in _leaves(value)):
            return [] if isinstance(value, list) else {}  # Slots, which `build` makes anew.
        if isinstance(value, (list, dict)):
            return list(map(unused, value)) if isinstance(value, list) else dict(value)
        return value

    settings = _settings(optimizer)
    if isinstance(optimizer, _MULTI):
        clones.update({id(member): clone_optimizer(member, same_rate) for member in optimizer.optimizers})
        settings["_optimizer_map"] = lambda variable: unused(optimizer._optimizer_map(variable))
    arguments = inspect.signature(type(optimizer).__init__).parameters  # A variable among them is the user's to change.
    vars(twin).update({name: v if name in arguments and is_variable(v) else unused(v) for name, v in settings.items()})
    return twin


def unused_copy(optimizer: Optimizer, same_rate: bool = True) -> Any:
    """Within a `LossScaleOptimizer` if it is."""
    twin = clone_optimizer(inner_optimizer(optimizer), same_rate)
    return twin if inner_optimizer(optimizer) is optimizer else keras.mixed_precision.LossScaleOptimizer(twin)


def move_into_scope(optimizer: Optimizer) -> None:
    """Make an unused optimizer's variables anew in the current scope. The user's references stay valid."""
    inner = inner_optimizer(optimizer)
    for part in {id(part): part for part in (inner, *members(inner))}.values():
        twin = clone_optimizer(part, same_rate=True)
        if not is_legacy(part):
            write(step_counter(twin), read(step_counter(part)))
        fresh = vars(twin)
        vars(part).update({name: v for name, v in fresh.items() if name not in ("_optimizer_map", "_inner_optimizers")})
    if inner is not optimizer:
        settings = {name: getattr(optimizer, name) for name in ("initial_scale", "dynamic_growth_steps")}
        vars(optimizer).update(vars(type(optimizer)(inner, **settings)))


def apply_reduced(optimizer: Optimizer, pairs: list[tuple[Any, Any]]) -> None:
    """Apply gradients that are already summed over the replicas."""
    legacy = is_legacy(optimizer)
    summed = {"experimental_aggregate_gradients": False} if legacy else {"skip_gradients_aggregation": True}
    if not KERAS_3:  # Its sum over one replica refuses a mix of tensors from inside and outside a `tf.cond`.
        pairs = [(tf.identity(gradient), variable) for gradient, variable in pairs]
    optimizer.apply_gradients(pairs, **(summed if tf.distribute.has_strategy() and not KERAS_3 else {}))


def updating_with(optimizer: Optimizer, update: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """Have a Keras 3 optimizer call `update(gradients, variables, rate)` in place of each variable's `update_step`."""
    return patched(optimizer, _backend_update_step=update)


def adam_moments(optimizer: Optimizer, variable: Variable) -> tuple[Any, Any]:
    index = optimizer._get_variable_index(variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def gradient_overrides(optimizer: Optimizer) -> list[str]:
    """A subclass's own methods by which Keras 2's `fit` would have it compute the gradients."""
    names = () if KERAS_3 else ("minimize", "compute_gradients", "_compute_gradients", "_get_gradients")
    return [name for name in names if not is_stock(getattr(optimizer, name, keras.Model))]


@contextlib.contextmanager
def no_aggregation(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Keras 3 has no argument to skip its own sum over the replicas."""
    with contextlib.ExitStack() as patches:
        for optimizer in optimizers:
            patches.enter_context(patched(optimizer, _all_reduce_sum_gradients=list))
            patches.enter_context(no_aggregation([held for held in vars(optimizer).values() if is_optimizer(held)]))
        yield


def loss_scale_settings(optimizer: Optimizer) -> tuple[float, int | None] | None:
    """A `LossScaleOptimizer`'s first scale, and the steps after which it doubles if it is dynamic."""
    if inner_optimizer(optimizer) is optimizer:
        return None
    return float(optimizer.initial_scale), optimizer.dynamic_growth_steps


def loss_scale_variables(optimizer: Optimizer, variables: Sequence[Variable]) -> tuple[Any, Any] | None:
    """A dynamic `LossScaleOptimizer`'s own scale and counter."""
    if inner_optimizer(optimizer) is optimizer or optimizer.dynamic_growth_steps is None:
        return None
    if not KERAS_3:
        return optimizer._loss_scale.current_loss_scale, optimizer._loss_scale.counter
    if not optimizer.built:
        optimizer.build(list(variables))
    return optimizer.dynamic_scale, optimizer.step_counter
