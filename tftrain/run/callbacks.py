"""Calls Keras callbacks as `Model.fit` does, and saves and restores their state."""

from __future__ import annotations

import collections
import contextlib
import copy
import csv
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from tftrain import compat
from tftrain.compat import keras
from tftrain.storage import atomic
from tftrain.support import trees
from tftrain.support.arguments import describe
from tftrain.support.signals import SecondInterrupt

stock = keras.callbacks
_PATIENT = (stock.EarlyStopping, stock.ReduceLROnPlateau)
_HOOKS = [name for name in vars(stock.Callback) if name.startswith("on_")]


def checked(callbacks: Any) -> list[Any]:
    if isinstance(callbacks, stock.CallbackList):
        callbacks = callbacks.callbacks
    if not isinstance(callbacks, (list, tuple)) or hasattr(callbacks, "on_epoch_end"):
        callbacks = [callbacks]
    callbacks = list({id(callback): callback for callback in callbacks if callback is not None}.values())
    for callback in callbacks:
        if isinstance(callback, type) or not any(callable(getattr(callback, hook, None)) for hook in _HOOKS):
            raise TypeError(
                "A callback must be a Keras callback, or have a hook such as on_epoch_end(epoch, logs); "
                f"got {describe(callback)}."
            )
        if _is_a(callback, "BackupAndRestore"):
            raise ValueError(
                "BackupAndRestore works only in Model.fit. Leave it out: run_dir= (save_dir= and resume() in "
                "the classic loop) saves and resumes the whole run."
            )
        if _is_a(callback, "SwapEMAWeights"):
            raise ValueError("Leave SwapEMAWeights out: with use_ema=True, validation already uses the averages.")
    return callbacks


def _is_a(callback: Any, *names: str) -> bool:
    return any(kind.__name__ in names for kind in type(callback).__mro__)


def writes_files(callback: Any) -> bool:
    """Whether only the chief of several workers should run it. Keras 2's checkpoint sees to that itself."""
    names = ["CSVLogger", "TensorBoard", "ProgbarLogger", "LossHistory", "BatchViewer"]
    return _is_a(callback, *names, *["ModelCheckpoint"] * compat.KERAS_3)


class Hooks:
    """A hook that raises does not keep the other callbacks from their turn: the loop calls `raise_failure`
    at its next consistent point, so that the state it saves can be resumed exactly."""

    def __init__(self, model: Any, callbacks: Sequence[Any]) -> None:
        self._model, self.callbacks = model, list(callbacks)
        self.begun: list[Any] = []
        self._failure: BaseException | None = None
        self._deferred_weights: list[Any] = []
        self._listeners = {hook: self._find(hook) for hook in _HOOKS}

    def listens(self, *hooks: str) -> bool:
        return any(self._listeners[hook] for hook in hooks)

    def emit(self, hook: str, *args: Any) -> None:
        for callback, method in self._listeners[hook]:
            defers = hook == "on_epoch_end" and isinstance(callback, stock.EarlyStopping)
            try:
                if defers:  # Older Keras 2 restores the best weights here, before this epoch's are saved.
                    with compat.patched(self._model, set_weights=self._deferred_weights.append):
                        method(*args)
                else:
                    method(*args)
            except SecondInterrupt:
                raise
            except BaseException as error:
                self._failure = self._failure or error

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def raise_failure(self) -> None:
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure

    def begin(self, params: dict[str, Any], states: Mapping[str, Any], epoch: int, new_phase: bool) -> None:
        """Fire `on_train_begin` where that is still due. It resets Keras's callbacks, so states come after."""
        for key, callback in self._keyed().items():
            getattr(callback, "set_params", lambda _: None)(params)
            if any(callback is other for other in self.begun):
                continue
            getattr(callback, "set_model", lambda _: None)(self._model)
            with _appending(callback, epoch if key in states else None):
                getattr(callback, "on_train_begin", lambda _: None)({})
            self.begun.append(callback)
            if key in states and not (new_phase and isinstance(callback, _PATIENT)):
                _set_state(callback, states[key])
            _get_state(callback)  # A state that cannot be stored should fail now, not after an epoch.

    def end(self, logs: dict[str, float]) -> None:
        self.begun = []
        if self._deferred_weights:
            self._model.set_weights(self._deferred_weights.pop())
        self.emit("on_train_end", logs)

    def get_states(self) -> dict[str, Any]:
        return {key: _get_state(callback) for key, callback in self._keyed().items()}

    def set_states(self, states: Mapping[str, Any]) -> None:
        for key, callback in self._keyed().items():
            if key in states:
                _set_state(callback, states[key])

    def monitors(self) -> list[tuple[Any, str]]:
        return [
            (callback, callback.monitor)
            for callback in self.callbacks
            if isinstance(callback, _PATIENT)
            or (isinstance(callback, stock.ModelCheckpoint) and callback.save_best_only)
        ]

    def restores_best(self) -> bool:
        return any(getattr(callback, "restore_best_weights", False) for callback in self.callbacks)

    def may_add_logs(self) -> bool:
        """Whether a callback of the user's could add values to an epoch's logs."""
        return any(
            not type(callback).__module__.startswith(("keras.", "tf_keras.", "tftrain."))
            or isinstance(callback, stock.LambdaCallback)
            for callback, _ in self._listeners["on_epoch_end"]
        )

    def _find(self, hook: str) -> list[tuple[Any, Callable[..., Any]]]:
        alias = hook.replace("on_train_batch", "on_batch")
        return [
            (callback, getattr(callback, hook, None) or getattr(callback, alias))
            for callback in self.callbacks
            if compat.overrides_hook(callback, hook) or compat.overrides_hook(callback, alias)
        ]

    def _keyed(self) -> dict[str, Any]:
        """By class and monitor, so that adding or reordering other callbacks confuses no state."""
        seen: collections.Counter[str] = collections.Counter()
        keyed = {}
        for callback in self.callbacks:
            name = f"{type(callback).__name__}({getattr(callback, 'monitor', '')})"
            keyed[f"{name}{seen[name]}"] = callback
            seen[name] += 1
        return keyed


def _fields(callback: Any) -> list[str]:
    known = [name for kind, names in compat.CALLBACK_FIELDS.items() if isinstance(callback, kind) for name in names]
    return [name for name in known if hasattr(callback, name)]


def _joins(callback: Any) -> bool:
    return hasattr(callback, "get_state") and hasattr(callback, "set_state")


def _get_state(callback: Any) -> dict[str, Any]:
    own = copy.deepcopy(callback.get_state()) if _joins(callback) else None
    try:
        trees.pack(own, [])
    except TypeError as error:
        raise TypeError(f"{type(callback).__name__}.get_state(): {error}.") from error
    return {"fields": {name: getattr(callback, name) for name in _fields(callback)}, "own": own}


def _set_state(callback: Any, state: Mapping[str, Any]) -> None:
    for name in _fields(callback):
        if name in state["fields"] and (state["fields"][name] is not None or name != "best"):
            setattr(callback, name, state["fields"][name])
    if _joins(callback) and state["own"] is not None:
        callback.set_state(copy.deepcopy(state["own"]))


@contextlib.contextmanager
def _appending(callback: Any, epoch: int | None) -> Any:
    """A `CSVLogger` of a run that goes on keeps its rows before `epoch`, and loses those it will write again."""
    if epoch is None or not isinstance(callback, stock.CSVLogger) or not Path(callback.filename).is_file():
        yield
        return
    path, append = Path(callback.filename), callback.append
    rows = list(csv.reader(path.read_text(encoding="utf-8").splitlines(), delimiter=callback.sep))
    while rows and rows[-1] and rows[-1][0].isdigit() and int(rows[-1][0]) >= epoch:
        if rows.pop()[0] == str(epoch):
            break
    text = io.StringIO()
    csv.writer(text, delimiter=callback.sep).writerows(rows)
    atomic.write(path, text.getvalue())
    callback.append = True
    try:
        yield
    finally:
        callback.append = append
