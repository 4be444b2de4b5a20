"""Unused copies of an optimizer, and the record of its `build` that lets them be made."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tftrain.compat.optimizers import (
    MULTI,
    base_class,
    inner_optimizer,
    is_keras_optimizer,
    is_legacy,
    is_optimizer,
    leaves,
    members,
    optimizer_is_built,
    rate_source,
    settings_of,
    step_counter,
)
from tftrain.compat.types import Optimizer, Variable
from tftrain.compat.variables import is_variable, read, write
from tftrain.compat.version import KERAS_3, is_stock, keras
from tftrain.support.notes import notes

_PLAIN = (bool, int, float, type(None))


def build_optimizer(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    with contextlib.ExitStack() as records:
        for part in _parts(optimizer):
            if not isinstance(part, MULTI) and not optimizer_is_built(part):
                records.enter_context(_noting_changes(part))
        if is_legacy(optimizer):
            optimizer._create_all_weights(variables)
        else:
            optimizer.build(list(variables))
            _insist_on_slots(optimizer, variables)


def _parts(optimizer: Optimizer) -> list[Any]:
    """With the optimizers that it holds, which its `build` may build."""
    held = filter(is_keras_optimizer, leaves(settings_of(optimizer)))
    return [optimizer, *(part for inner in held for part in _parts(inner))]


@contextlib.contextmanager
def _noting_changes(optimizer: Optimizer) -> Iterator[None]:
    """A subclass may tell by any attribute whether it is built, so a copy has to be without all that `build` did."""
    before = settings_of(optimizer)
    lists = {name: list(value) for name, value in before.items() if isinstance(value, list)}
    copies = lists | {name: dict(value) for name, value in before.items() if isinstance(value, dict)}
    yield

    def is_changed(name: str, value: Any) -> bool:
        return name not in before or value is not before[name] or (name in copies and len(value) != len(copies[name]))

    record = notes(optimizer)
    record.after_build = {name: value for name, value in settings_of(optimizer).items() if is_changed(name, value)}
    record.before_build = {name: value for name, value in (before | copies).items() if name in record.after_build}


def _made_by_build(optimizer: Optimizer) -> set[str]:
    """An attribute that has been given another value since is a setting from then on."""
    made = notes(optimizer, keep=False).after_build or {}
    for name, then in list(made.items()):
        now = vars(optimizer).get(name)
        if not (now is then or (isinstance(now, _PLAIN) and isinstance(then, _PLAIN) and now == then)):
            del made[name]
    return set(made)


def _insist_on_slots(twin: Optimizer, variables: Sequence[Variable]) -> None:
    """For the copy of an optimizer that Keras has built, of which there is no record."""
    emptied = notes(twin, keep=False).emptied_slots
    if not emptied or is_stock(type(twin).build):
        return
    if not optimizer_is_built(twin):  # Its `build` may have asked whether they exist.
        for name in emptied:
            del vars(twin)[name]
        with contextlib.suppress(AttributeError):
            twin.build(list(variables))
    if not optimizer_is_built(twin) or any(vars(twin).get(name) == [] for name in emptied):
        raise ValueError(
            f"Layers that start to train late, and the diagnostics, need an unused copy of {type(twin).__name__}. "
            f"Keras has built this one, and in a copy its build does not make {' and '.join(emptied)} anew. "
            f"Pass a new one, or let build go by `{'built' if KERAS_3 else '_built'}`."
        )


def copy_settings(optimizer: Optimizer, twin: Any) -> None:
    """Numbers such as `weight_decay`, which may have changed since the twin was made."""
    clipping = ("_clipnorm_fn", "_clipvalue_fn", "_global_clipnorm_fn")  # A legacy one makes them of its numbers.
    its_own = _made_by_build(optimizer)  # Such as a count of its variables.
    for name, value in settings_of(optimizer).items():
        if (isinstance(value, _PLAIN) or name in clipping) and name not in its_own:
            vars(twin)[name] = value


def clone_optimizer(optimizer: Optimizer, same_rate: bool = False) -> Any:
    """An unused optimizer with the same settings. Unless `same_rate`, its rate is a variable to be set.

    `from_config` would lose what `get_config` leaves out, such as a subclass's arguments.
    """
    rate = rate_source(optimizer) if same_rate and not isinstance(optimizer, MULTI) else 1.0
    rate = rate if callable(rate) or isinstance(rate, float) else float(read(rate))
    twin = object.__new__(type(optimizer))
    base_class(type(optimizer)).__init__(twin, name="twin", **({"learning_rate": rate} if KERAS_3 else {}))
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
        if _holds_slots(value):
            return [] if isinstance(value, list) else {}  # `build` makes them anew.
        if isinstance(value, (list, dict)):
            return list(map(unused, value)) if isinstance(value, list) else dict(value)
        return value

    record, made = notes(optimizer, keep=False), _made_by_build(optimizer)
    settings = {name: value for name, value in settings_of(optimizer).items() if name not in made}
    settings |= {name: value for name, value in record.before_build.items() if name in made}
    if record.after_build is None and optimizer_is_built(optimizer):
        notes(twin).emptied_slots = [name for name, value in settings.items() if _holds_slots(value)]
    if isinstance(optimizer, MULTI):
        clones.update({id(member): clone_optimizer(member, same_rate) for member in optimizer.optimizers})
        settings["_optimizer_map"] = lambda variable: unused(optimizer._optimizer_map(variable))
    arguments = inspect.signature(type(optimizer).__init__).parameters  # A variable among them is the user's to change.
    vars(twin).update({name: v if name in arguments and is_variable(v) else unused(v) for name, v in settings.items()})
    return twin


def _holds_slots(value: object) -> bool:
    return isinstance(value, (list, Mapping)) and any(is_variable(v) and not v.trainable for v in leaves(value))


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
