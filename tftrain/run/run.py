"""A run in memory: what it trains, with which options, and how far it has come."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.compat import keras
from tftrain.data.seeds import Seeds, derive
from tftrain.engine.learner import Learner as Setup
from tftrain.engine.rate import Rate
from tftrain.engine.runner import Runner
from tftrain.engine.stash import Stash
from tftrain.errors import warn
from tftrain.history import History
from tftrain.run import callbacks as hooks
from tftrain.run import freezing
from tftrain.run.options import Options
from tftrain.run.progress import Means, Progress
from tftrain.storage.saving import best_counts
from tftrain.support import arguments


class Run:
    def __init__(self, setup: Setup, options: Options) -> None:
        self.progress, self.history = Progress(), History()
        self.settings: dict[str, Any] = {}
        self.trainable: list[int] = []  # As of the latest epoch.
        self.new_phase = False  # The next epoch begins another stage of training, rather than extending one.
        # The weights as trained, and the averaged or best ones that took their place when the phase ended.
        self.replaced: tuple[list[np.ndarray], list[np.ndarray]] | None = None
        self.pending: dict[str, Any] = {}  # Parts of a saved state whose owners do not exist yet.
        self.consistent = True  # Whether a state saved now could be resumed exactly.
        self.runners: dict[str, Runner] = {}
        self.means = Means()  # Of the latest pass.
        self.hooks = hooks.Hooks(setup.model, [])
        self.setup = setup
        self.configure(options)

    @property
    def rate(self) -> Rate:
        return self.setup.rate

    def configure(self, options: Options) -> None:
        """Go on with other options. The compiled steps stay as far as they can."""
        setup = self.setup
        for role in ("train", "val"):
            if role not in self.runners or self.runners[role].jit != options.jit:
                self.runners[role] = Runner(setup, role == "train", options.jit, None)
        self.options, self.rate.schedule = options, options.schedule
        self.frozen = [] if options.freeze is None else freezing.checked(setup.model, options.freeze)
        self.runners["train"].seed = options.seed
        if self.progress.step:
            self.pending.setdefault("callbacks", self.hooks.get_states())
        chief, begun = setup.replicas.is_chief, self.hooks.begun
        self.hooks = hooks.Hooks(setup.model, [c for c in options.callbacks if chief or not hooks.writes_files(c)])
        self.hooks.begun = begun
        self.check_rate_writers()

    def start(self, epoch: int) -> None:
        """Begin from nothing, with the model and optimizer as they are."""
        seeds = self.setup.replicas.workers.gather(tuple(Seeds.of(self.options.seed)))[0]
        self.progress, self.history = Progress(seeds=seeds, epoch=epoch), History()
        self.replaced, self.pending, self.hooks.begun = None, {}, []
        self.rate.forget()
        for updater in self.setup.updaters.values():
            updater.accumulator.clear()
        for number, state in enumerate(self.setup.random_states()):  # On Keras 2, asking creates them.
            if self.options.seed is not None:
                compat.seed_state(state, derive(self.options.seed, "layer", number))

    def logs(self) -> dict[str, float]:
        """Of the epoch so far."""
        logs = self.progress.means.result()
        if self.options.on_nan == "skip":
            logs["skipped_batches"] = float(self.progress.skipped)
        return logs if self.progress.rate is None else {**logs, "learning_rate": self.progress.rate}

    def last_logs(self) -> dict[str, float]:
        return {name: values[-1] for name, values in self.history.history.items()}

    def mode(self, name: str) -> str | None:
        saving = self.options.saving
        if saving.mode != "auto" and name == (saving.monitor or (self.progress.monitor or [None])[0]):
            return saving.mode
        return self.setup.metrics.mode(name)

    def settle_modes(self) -> None:
        """Before step 1, so that no monitor fails for want of a direction after an epoch."""
        saving = self.options.saving
        for name in filter(None, [saving.monitor, *best_counts(saving, None)]):
            if self.mode(name) is None:
                raise ValueError(f"Cannot tell whether {name!r} should rise or fall. Pass Saving(mode='min' or 'max').")
        for callback, name in self.hooks.monitors():
            if not compat.settle_mode(callback, self.mode(name)):
                raise ValueError(
                    f"Cannot tell whether {name!r} should rise or fall. Pass mode='min' or 'max' to "
                    f"{type(callback).__name__}."
                )

    def missing_monitor(self, names: Collection[str], verdict: str) -> str | None:
        """What to say if a monitored value is not among `names`."""
        saving = self.options.saving
        wanted = [("Saving", name) for name in (saving.monitor, *best_counts(saving, None)) if name]
        for owner, name in [*wanted, *((type(c).__name__, name) for c, name in self.hooks.monitors())]:
            if name not in names:
                hint = "There is no validation data. " if name[:4] == "val_" and name[4:] in names else ""
                return f"{owner} monitors {name!r}, which {verdict}. {hint}{arguments.nearest(name, names)}"
        return None

    def choose_monitor(self, names: Collection[str]) -> None:
        """What makes the best weights."""
        saving = self.options.saving
        chosen = saving.monitor or next((name for name in ("val_loss", "loss") if name in names), None)
        mode = saving.mode if saving.mode != "auto" else chosen and self.mode(chosen)
        monitor = (chosen, mode) if chosen and mode else None
        if monitor != self.progress.monitor:
            self.progress.monitor, self.progress.best = monitor, None
        self.history.monitor = monitor

    def improves(self, logs: dict[str, float]) -> bool:
        """Whether these are the best values so far, which is then recorded."""
        name, mode = self.progress.monitor or ("", "")
        value, best = logs.get(name, math.nan), self.progress.best
        if math.isfinite(value) and (best is None or (value < best if mode == "min" else value > best)):
            self.progress.best = value
            return True
        return False

    @contextlib.contextmanager
    def lending_metrics(self) -> Iterator[None]:
        """A callback may read the running values, or evaluate the model with the very metrics that hold them."""

        def before_reset() -> None:
            stash.add_metrics(self.setup.metric_objects())
            self.setup.reset_metrics()

        with Stash() as stash, compat.running_metrics(self.setup.model, self.means.result, before_reset):
            yield

    def note_trainable(self) -> None:
        """Keras 3 leaves the regularisers of frozen weights out of the loss."""
        before, self.trainable = self.trainable, self.setup.trainable()
        if before != self.trainable and self.history.epoch and self.setup.regularizes:
            weights, penalised = self.setup.weights(), set(map(id, compat.penalised_weights(self.setup.model)))
            if any(
                id(weights[place]) in penalised for place in set(before) ^ set(self.trainable) if place < len(weights)
            ):
                warn(
                    "Weights with a regulariser were frozen or unfrozen, and Keras counts its penalty only while they "
                    "train. So loss and val_loss jump by that penalty, and cannot be compared with earlier epochs' to "
                    "choose the best weights or to stop. Monitor a metric, as in Saving(monitor='val_accuracy')."
                )

    @contextlib.contextmanager
    def averaged(self) -> Iterator[bool]:
        """Under `use_ema`, hold the averaged weights in the model for a while. Yields whether it does."""
        weights = [weight for _, group in self._to_finalize(averages_only=True) for weight in group]
        with Stash() as trained:
            trained.add(weights)
            self.finalize_weights(averages_only=True)
            averages = Stash()
            averages.add(weights if self.hooks.callbacks else ())
            try:
                yield bool(weights)
            finally:  # Training goes on from what a callback has assigned.
                trained.discard(filter(averages.changed, weights) if self.hooks.callbacks else ())

    def finalize_weights(self, averages_only: bool = False) -> None:
        for optimizer, weights in self._to_finalize(averages_only):
            optimizer.finalize_variable_values(weights)

    def replaces_weights_at_end(self) -> bool:
        return bool(self._to_finalize(averages_only=False)) or self.hooks.restores_best()

    def read_weights(self) -> list[np.ndarray]:
        return [compat.read(weight) for weight in self.setup.weights()]

    def put_back_trained_weights(self) -> None:
        """So that extending a run equals never having stopped. Weights that the user has set stay."""
        replaced, self.replaced = self.replaced, None
        if replaced and not self.new_phase and same_arrays(replaced[1], self.read_weights()):
            for weight, value in zip(self.setup.weights(), replaced[0], strict=True):
                compat.write(weight, value)

    def _to_finalize(self, averages_only: bool) -> list[tuple[Any, list[Any]]]:
        return [pair for updater in self.setup.updaters.values() for pair in updater.to_finalize(averages_only)]

    def check_rate_writers(self) -> None:
        writers = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
        names = ["schedule="] * (self.options.schedule is not None)
        names += [type(callback).__name__ for callback in self.options.callbacks if isinstance(callback, writers)]
        if names and not self.rate.writable:
            raise ValueError(
                f"{names[0]} sets the learning rate, but the optimizer's rate is a LearningRateSchedule or a "
                "function, which cannot be set. Give the optimizer a number, and use schedule=."
            )
        if names and "" not in self.setup.updaters:
            raise ValueError(f"{names[0]} sets the learning rate, but there is no optimizer.")


def same_arrays(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return len(first) == len(second) and all(a.tobytes() == b.tobytes() for a, b in zip(first, second, strict=True))
