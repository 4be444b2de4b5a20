"""What a step reads beside the weights: what is frozen, the numbers on Keras's objects, and variables of no model.

A script sets such values between calls, and callbacks set them within one. So each has two: the one that the script
last gave it, and the present one. A rerun script that gives the same again has changed nothing.
"""

import contextlib
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat import keras
from tftrain.compat.types import Layer, Variable
from tftrain.engine import watch
from tftrain.engine.learner import Learner
from tftrain.errors import warn
from tftrain.storage.state_file import raw_bytes
from tftrain.support.types import State

Key = tuple[str, int, str]  # The kind of owner, its place among those, and the attribute.
RATE: Key = "optimizer", -1, "learning_rate"
_PLAIN = frozenset((type(None), bool, int, float, np.float32, np.float64, np.int32, np.int64, np.bool_))
_SET_EACH_TIME = "The script has come back to the first value, so a rerun that gives it means it."
_CLIPPING = "clipnorm", "clipvalue", "global_clipnorm"
_NOT_SETTINGS = compat.BOOKKEEPING | {"built", "compiled", "loss"}


class Hyperparameters:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self.variables: dict[Key, Variable] = {}
        self._readers: Mapping[str, object] = {}
        self._by_schedule: set[int] = set()  # The layers that `freeze=` sees to.
        self.reset()

    def reset(self, known: bool = True) -> None:
        self.are_known = known  # They are not after a state of format 1.
        self.restored: list[Variable] = []
        self._given: dict[Key, Any] = {}
        self._first: dict[Key, Any] = {}  # What the phase began with, for those that the script has changed within it.
        self._left: dict[Key, Any] = {}
        self._noted_at: int | None = None
        self._changed: set[Key] = set()
        self._waiting: dict[Key, np.ndarray] = {}  # For variables that the step has yet to create.
        self._floats: int | None = None  # The checksum of all floats that the step can reach, at its first trace.
        self._floats_changed = False

    def look(self, readers: Mapping[str, object], by_schedule: Collection[Layer]) -> None:
        """Find the variables that the steps, or these other `readers`, can reach."""
        self._readers, self._by_schedule = readers, set(map(id, by_schedule))
        learner = self._learner
        rates = [compat.rate_source(optimizer) for optimizer in learner.rate.optimizers]
        own = {"step": [learner.read_by_steps(), learner.rate.schedule, *filter(callable, rates)]}
        own["wrapped rate"] = list(map(compat.rate_source, self._wrapped_optimizers()))
        known = [*learner.weights(), *learner.random_states(), *rates]
        self.variables = {}
        for reader, variables in watch.free_variables({**own, **readers}, known).items():
            for variable in variables:
                form = f"{compat.tf_variable(variable).dtype.name}{list(variable.shape)}"
                self.variables[reader, sum(key[::2] == (reader, form) for key in self.variables), form] = variable

    def begin_call(self, begins_phase: bool) -> None:
        self._first = {} if begins_phase else self._first
        for key, mark in self._marks().items():
            if key in self._given and self._left.get(key, mark) != mark:
                self._changed.add(key)
                if not begins_phase and self._first.setdefault(key, self._given[key]) == mark:
                    self._first[key] = _SET_EACH_TIME
                self._given[key] = mark
            self._given.setdefault(key, mark)

    def note_changes(self, step: int | None = None) -> None:
        present = self._attributes() if self._given else {}
        self._changed |= {key for key, value in present.items() if self._given.get(key, value) != value}
        self._noted_at = step

    def end_call(self) -> None:
        self.note_changes()
        self._left = self._marks()

    def note_trace(self, step: int) -> None:
        self.look(self._readers, [layer for layer in self._learner.layers() if id(layer) in self._by_schedule])
        for key in self._waiting.keys() & self.variables.keys():
            compat.write(self.variables[key], self._waiting[key])
        if step == self._noted_at:  # What differs now is the trace's own doing.
            self._given |= {key: value for key, value in self._attributes().items() if key not in self._changed}
        floats = watch.checksum_of_floats(self._learner.read_by_steps())
        if self._floats_changed and floats == self._floats:
            warn(
                "The run goes on, but not exactly as an uninterrupted one: a Python number that the step reads was "
                "changed during the run, and now has its first value again. Hold it in a tf.Variable, or give the "
                "callback that changes it get_state and set_state."
            )
        self.are_known = True
        self._waiting, self._floats_changed, self._floats = {}, False, self._floats or floats

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """The attributes. `variables` are for the caller's stash."""
        before = self._attributes() if self.are_known else {}
        yield
        present = self._attributes()
        self._set({key: value for key, value in before.items() if present.get(key, value) != value})

    def get_state(self, read: Callable[[Variable], np.ndarray]) -> State:
        self.note_changes()
        now = {key: value for key, value in self._attributes().items() if key in self._changed}
        now |= {key: read(variable) for key, variable in self.variables.items()} | self._waiting
        floats = watch.checksum_of_floats(self._learner.read_by_steps())
        changed = self._floats_changed or self._floats not in (None, floats)
        given = {key: self._given.get(key) for key in (*now, RATE)}
        marks = {"given": given, "first": dict(self._first), "changed": sorted(self._changed)}
        return {**marks, "now": now, "floats": (self._floats, changed)}

    def set_state(self, state: State, begun: bool, ended: bool, keeps: Callable[[object], bool], tells: bool) -> None:
        """Once a call has `begun`, the saved values apply. Before that, so does what the script has changed.

        `keeps` tells the objects that hold the run's values already, with the script's changes on top.
        """
        self.reset()
        self._given, self._first, self._changed = dict(state["given"]), dict(state["first"]), set(state["changed"])
        self._floats, self._floats_changed = state["floats"]
        self.restored = [variable for key, variable in self.variables.items() if key in state["now"]]
        marks, owners, saved = self._marks(), self._owners(), {}
        for key, value in state["now"].items():
            if key not in marks:
                self._waiting |= {key: np.array(value)} if isinstance(value, np.ndarray) else {}
                continue
            owner = self.variables[key] if key in self.variables else owners[key[:2]]
            kept = keeps(self._learner.model if key[0] in ("layer", "weight") else owner)
            is_edited = marks[key] not in (self._given[key], _mark(value))
            if begun or not (kept or is_edited) or (is_edited and self.is_left_behind(key, marks[key], ended)):
                saved[key] = value
            elif marks[key] != _mark(value):
                self._given[key] = marks[key]
            if tells and is_edited and not kept and (begun or key not in self._changed):
                name = f"{getattr(owner, 'name', key[0])}.{key[2]}"
                name = f"The variable {compat.variable_name(owner)!r}" if key in self.variables else name
                warn(f"{name} is not as the saved run began with it; the {'saved' if begun else 'new'} value applies.")
        self._set(saved)

    def is_left_behind(self, key: Key, mark: Any, ended: bool) -> bool:
        """Whether the rerun has skipped the epochs in which the script changed a value. The user is told then."""
        if ended or key not in self._first or self._first[key] != mark:
            return False
        name = "a variable" if key in self.variables else "the rate" if key == RATE else key[2]
        warn(
            f"The script had changed {name} between two epochs, and now gives the first value again. The saved value "
            "applies, which is exact only if the script would not have changed it before this epoch. To be sure, "
            "set it before each epoch, from the epoch's number alone."
        )
        return True

    def note_rate(self, given: list[float | None]) -> None:
        self._given[RATE] = given

    def _optimizers(self) -> list[Any]:
        return [member for updater in self._learner.updaters.values() for member in compat.members(updater.optimizer)]

    def _wrapped_optimizers(self) -> list[Any]:
        return [held for optimizer in self._optimizers() for held in compat.held_optimizers(optimizer)]

    def _owners(self) -> dict[tuple[str, int], Any]:
        learner = self._learner
        losses = tf.nest.flatten(learner.loss and learner.loss.given)
        optimizers = [*self._optimizers(), *self._wrapped_optimizers()]
        others = {"optimizer": optimizers, "loss": [loss for loss in losses if isinstance(loss, keras.losses.Loss)]}
        found = {(kind, place): owner for kind, group in others.items() for place, owner in enumerate(group)}
        return _layers_and_weights(learner.layers()) | found

    def _attributes(self) -> dict[Key, Any]:
        return _attributes(self._owners(), self._by_schedule)

    def _marks(self) -> dict[Key, Any]:
        variables = {key: _mark(compat.snapshot(variable)) for key, variable in self.variables.items()}
        return {**self._attributes(), **variables, RATE: self._learner.rate.read()}

    def _set(self, values: Mapping[Key, Any]) -> None:
        for key in values.keys() & self.variables.keys():
            compat.write(self.variables[key], values[key])
        _set_attributes(self._owners(), {key: value for key, value in values.items() if key not in self.variables})


def restore_layers(model: Layer, state: State | None) -> None:
    """What callbacks had changed on a model that is as its script builds it."""
    owners = _layers_and_weights(compat.all_layers(model))
    present, (given, now) = _attributes(owners, ()), (state["given"], state["now"]) if state else ({}, {})
    _set_attributes(owners, {key: value for key, value in now.items() if key in present and present[key] == given[key]})


def _layers_and_weights(layers: list[Layer]) -> dict[tuple[str, int], Any]:
    """A layer's own weights go by its place, so that one more weight does not move the others."""
    owners = {("layer", place): layer for place, layer in enumerate(layers)}
    return owners | {("weight", place): layer for place, layer in enumerate(layers) if compat.KERAS_3}


def _attributes(owners: Mapping[tuple[str, int], Any], by_schedule: Collection[int]) -> dict[Key, Any]:
    found: dict[Key, Any] = {}
    for (kind, place), owner in owners.items():
        if kind != "weight":
            plain = (item for item in vars(owner).items() if type(item[1]) in _PLAIN and item[0][0] != "_")
            found |= {(kind, place, name): value for name, value in plain if name not in _NOT_SETTINGS}
        if kind == "optimizer":  # A legacy one has them as properties.
            limits = {(kind, place, name): getattr(owner, name, None) for name in _CLIPPING}
            found |= {key: limit for key, limit in limits.items() if type(limit) in _PLAIN}
        elif kind == "layer" and id(owner) not in by_schedule:
            found[kind, place, "trainable"] = owner.trainable
        elif kind == "weight" and id(owner) not in by_schedule:
            found[kind, place, "trainable"] = [weight.trainable for weight in compat.learned_weights(owner)]
    return found


def _set_attributes(owners: Mapping[tuple[str, int], Any], values: Mapping[Key, Any]) -> None:
    for (kind, place, name), value in values.items():
        owner = owners[kind, place]
        if kind == "weight":
            for weight, trainable in zip(compat.learned_weights(owner), value, strict=False):
                weight.trainable = trainable
        elif (kind, name) == ("layer", "trainable"):
            compat.set_trainable_alone(owner, value, [])
        elif kind == "optimizer" and name in _CLIPPING:
            setattr(owner, name, value)
        else:
            vars(owner)[name] = value


def _mark(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return zlib.crc32(repr(value.tolist()).encode() if value.dtype == object else raw_bytes(value).data)
