"""Unused copies of an optimizer.

`from_config` would lose what `get_config` leaves out, such as a subclass's arguments. So a twin gets a copy of all that
the optimizer holds, as it was before `build`: a subclass may keep its slots anywhere, and tell by anything that it is
built.
"""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tftrain.compat import optimizers
from tftrain.compat.optimizers import MULTI, inner_optimizer, is_keras_optimizer, is_legacy, optimizer_is_built
from tftrain.compat.types import Optimizer, Variable
from tftrain.compat.variables import is_variable, read, write
from tftrain.compat.version import KERAS_3, is_stock
from tftrain.support import holdings
from tftrain.support.holdings import Contents
from tftrain.support.notes import notes

_CLIPPING = "_clipnorm_fn", "_clipvalue_fn", "_global_clipnorm_fn"  # A legacy optimizer makes them of its numbers.
_TF_FUNCTION = tf.types.experimental.GenericFunction


class _Built(NamedTuple):
    """What `build` has done to the optimizer, or to one thing that it holds."""

    holder: Any
    before: Contents
    made: Contents


def build_optimizer(optimizer: Optimizer, variables: Sequence[Variable]) -> None:
    with _noting_builds(optimizer, lambda part: not isinstance(part, MULTI) and not optimizer_is_built(part)):
        if is_legacy(optimizer):
            optimizer._create_all_weights(variables)
        elif notes(optimizer, keep=False).emptied and not is_stock(type(optimizer).build):
            _build_with_emptied_slots(optimizer, list(variables))
        else:
            optimizer.build(list(variables))


def as_part_of_build(optimizer: Optimizer) -> contextlib.AbstractContextManager[None]:
    """A twin gets nothing that the optimizer makes in this block, such as slots at their first use, or a count."""
    return _noting_builds(optimizer, lambda part: notes(part, keep=False).built is not None)


def clone_optimizer(optimizer: Optimizer, same_rate: bool = False, copies: dict[int, Any] | None = None) -> Any:
    """Unless `same_rate`, its rate is a variable to be set. `copies` has what stands for an object, by its `id`."""
    twin, copies, record = _bare(optimizer, same_rate), dict(copies or {}), notes(optimizer, keep=False).built
    copies.setdefault(id(optimizer), twin)
    graph, emptied = _unused_holdings(optimizer)
    given = optimizers.given_objects(optimizer)  # A variable among them is the user's to change.
    for part in optimizers.own_parts(optimizer):
        if id(part) in graph and id(part) not in copies and id(part) not in given:
            if is_keras_optimizer(part):
                copies[id(part)] = clone_optimizer(part, same_rate, copies)
                notes(twin).within.append((part, copies[id(part)]))
            elif not part.trainable:
                copies[id(part)] = tf.Variable(read(part), trainable=False)
    for function in (value for value, _ in graph.values() if isinstance(value, _TF_FUNCTION)):
        copies[id(function)] = tf.function(holdings.copied(graph[id(function)][1][0], graph, copies))
    vars(twin).update({name: holdings.copied(value, graph, copies) for name, value in graph[id(optimizer)][1].items()})
    if isinstance(optimizer, MULTI):
        twin._optimizer_map = functools.partial(_twin_of_member, optimizer, copies)
    holders = [(value, held) for value, held in graph.values() if value is optimizer or holdings.is_mutable(value)]
    notes(twin).copied = [(v, copies[id(v)], held) for v, held in holders if id(v) not in map(id, emptied)]
    notes(twin).emptied = [copies[id(slots)] for slots in emptied] if record is None else []
    return twin


def copy_settings(optimizer: Optimizer, twin: Any) -> None:
    """What may have changed since the twin was made: numbers such as `weight_decay`, and replaced helpers."""
    copies = {id(holder): its_copy for holder, its_copy, _ in notes(twin).copied}
    for holder, its_copy, then in notes(twin).copied:
        its_own = _made_by_build(optimizer, holder)  # Such as a count of its variables.
        for key, value in _held(optimizer, holder).items():
            if key in its_own:
                continue
            if _is_setting(value) or (isinstance(key, str) and key in _CLIPPING):
                holdings.put(its_copy, key, value)
            elif value is not then.get(key, value):
                graph = holdings.reach(value, lambda item: {} if id(item) in copies else holdings.contents(item))
                if not any(_is_state(item) for item, _ in graph.values() if item is not optimizer):
                    holdings.put(its_copy, key, holdings.copied(value, graph, dict(copies)))
                    then[key] = None  # So that a return to the first helper is followed too.


def twins_within(twin: Any) -> list[tuple[Any, Any]]:
    """Each optimizer that the original holds, at any depth, with its copy."""
    return [found for pair in notes(twin).within for found in (pair, *twins_within(pair[1]))]


def unused_copy(optimizer: Optimizer, same_rate: bool = True) -> Any:
    """Within a `LossScaleOptimizer` if it is."""
    twin = clone_optimizer(inner_optimizer(optimizer), same_rate)
    return twin if inner_optimizer(optimizer) is optimizer else optimizers.with_loss_scale(twin, like=optimizer)


def move_into_scope(optimizer: Optimizer) -> None:
    """Make an unused optimizer's variables anew in the current scope. The user's references stay valid."""
    inner = inner_optimizer(optimizer)
    parts = {id(part): part for part in (inner, *optimizers.members(inner))}
    for part in parts.values():
        twin, moving = clone_optimizer(part, True, parts), set(map(id, optimizers.own_parts(part))) - parts.keys()
        if not is_legacy(part):
            write(optimizers.step_counter(twin), read(optimizers.step_counter(part)))
        staying = [name for name, v in optimizers.settings_of(part).items() if moving.isdisjoint(holdings.reach(v))]
        vars(part).update({name: v for name, v in vars(twin).items() if name not in (*staying, "_tftrain")})
    if inner is not optimizer:
        vars(optimizer).update(vars(optimizers.with_loss_scale(inner, like=optimizer)))


def _bare(optimizer: Optimizer, same_rate: bool) -> Any:
    """One of the same class, with only what Keras's base class sets up."""
    rate = optimizers.rate_source(optimizer) if same_rate and not isinstance(optimizer, MULTI) else 1.0
    rate = rate if callable(rate) or isinstance(rate, float) else float(read(rate))
    twin = object.__new__(type(optimizer))
    optimizers.base_class(type(optimizer)).__init__(twin, name="twin", **({"learning_rate": rate} if KERAS_3 else {}))
    if is_legacy(optimizer):
        twin._hyper.update(optimizer._hyper, learning_rate=rate)
    elif not KERAS_3:
        twin._learning_rate = twin._build_learning_rate(rate)
    return twin


def _twin_of_member(multi: Optimizer, copies: dict[int, Any], variable: Variable) -> Any:
    member = multi._optimizer_map(variable)
    if is_keras_optimizer(member) and id(member) not in copies:
        copies[id(member)] = clone_optimizer(member, True)
    return copies.get(id(member), member)


def _held(optimizer: Optimizer, value: Any) -> Contents:
    if value is optimizer:
        return {name: v for name, v in optimizers.settings_of(optimizer).items() if name != "_optimizer_map"}
    return {0: value.python_function} if isinstance(value, _TF_FUNCTION) else holdings.contents(value)


@contextlib.contextmanager
def _noting_builds(optimizer: Optimizer, is_wanted: Callable[[Optimizer], bool]) -> Iterator[None]:
    with contextlib.ExitStack() as records:
        for part in filter(is_wanted, optimizers.all_optimizers(optimizer)):
            records.enter_context(_noting_build(part))
        yield


@contextlib.contextmanager
def _noting_build(optimizer: Optimizer) -> Iterator[None]:
    """Variables that were there before are noted too, so that they are not taken for slots."""
    graph = holdings.reach(optimizer, functools.partial(_held, optimizer))
    earlier = notes(optimizer).built
    with_variables = {key for key, (holder, _) in graph.items() if earlier is None and _holds_slots(holder)}
    yield
    record = {id(built.holder): built for built in earlier or ()}
    for holder, before in graph.values():
        made = {key: v for key, v in _held(optimizer, holder).items() if key not in before or v is not before[key]}
        if made or id(holder) in with_variables:
            first = record.get(id(holder), _Built(holder, before, {}))
            record[id(holder)] = first._replace(made=first.made | made)
    notes(optimizer).built = list(record.values())


def _made_by_build(optimizer: Optimizer, holder: Any) -> Contents:
    """What has been given another value since is a setting from then on."""
    record = notes(optimizer, keep=False).built or ()
    made: Contents = next((built.made for built in record if built.holder is holder), {})
    now = _held(optimizer, holder) if made else {}
    for key, then in list(made.items()):
        if not (now.get(key) is then or (_is_setting(now.get(key)) and _is_setting(then) and now.get(key) == then)):
            del made[key]
    return made


def _unused_holdings(optimizer: Optimizer) -> tuple[holdings.Graph, list[Any]]:
    """All that it held before its `build`, and the slots that had to be emptied because that does not explain them."""
    record, emptied = notes(optimizer, keep=False).built, []
    before = {id(built.holder): built.before for built in record or ()}
    is_used = record is not None or optimizer_is_built(optimizer)

    def before_build(value: Any) -> Contents:
        if id(value) not in before:
            return _held(optimizer, value)
        made = _made_by_build(optimizer, value)
        then, now = before[id(value)], _held(optimizer, value)
        return {key: then[key] if key in made else now[key] for key in now if key not in made or key in then}

    def unused(value: Any) -> Contents:
        if is_used and id(value) not in before and _holds_slots(value, before_build):
            emptied.append(value)
            return {}
        return before_build(value)

    return holdings.reach(optimizer, unused), emptied


def _holds_slots(value: object, contents_of: Any = holdings.contents) -> bool:
    """Whether it is a list or a dict with variables in it, or in the containers within it."""
    graph = holdings.reach(value, lambda item: contents_of(item) if isinstance(item, (list, tuple, Mapping)) else {})
    return isinstance(value, (list, Mapping)) and any(is_variable(v) and not v.trainable for v, _ in graph.values())


def _is_state(value: object) -> bool:
    return is_variable(value) or tf.is_tensor(value) or is_keras_optimizer(value)


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, (numbers.Number, str))


def _build_with_emptied_slots(twin: Optimizer, variables: list[Variable]) -> None:
    """For the copy of an optimizer that Keras has built, of which there is no record."""
    emptied, cause = notes(twin).emptied, None

    def lacks_slots() -> bool:
        held = holdings.reach(twin, functools.partial(_held, twin))
        return not optimizer_is_built(twin) or any(slots == [] and id(slots) in held for slots in emptied)

    try:
        twin.build(variables)
        if lacks_slots():  # It may have asked whether they exist.
            for name in [name for name, value in vars(twin).items() if id(value) in map(id, emptied) and not value]:
                del vars(twin)[name]
            twin.build(variables)
    except (AttributeError, LookupError) as error:
        cause = error
    if cause or lacks_slots():
        raise ValueError(
            f"Layers that start to train late, and the diagnostics, need an unused copy of {type(twin).__name__}. "
            "Keras has built this one, and in a copy its build does not make the slots anew. Pass a new one, or let "
            f"build make them whenever `{'built' if KERAS_3 else '_built'}` is not set."
        ) from cause
