"""Trial runs that leave the user's model, optimizer and folder as they were."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.compat import keras
from tftrain.data import batches
from tftrain.data.seeds import borrowed_globals
from tftrain.data.sources import Source
from tftrain.engine.learner import Learner
from tftrain.engine.stash import Stash
from tftrain.engine.updates import Updater
from tftrain.loop.epochs import Loop
from tftrain.run import freezing
from tftrain.run.options import Request
from tftrain.run.run import Run
from tftrain.storage.saving import Saving
from tftrain.support import arguments
from tftrain.trainer import Trainer


class Scratch:
    def __init__(self, trainer: Trainer, stash: Stash, batch_size: int) -> None:
        self.trainer, self.stash, self._batch_size = trainer, stash, batch_size
        self._own_optimizers = {
            n: value for n, value in vars(trainer.model).items() if compat.is_keras_optimizer(value)
        }

    def source(self, data: Any, epoch: int = 0) -> Source:
        """The data as the trainer would read it. No epoch hook of the data is called."""
        loop = self.twin(unpack=self.trainer._loop.run.options.unpack)._loop
        loop.run.progress.epoch, loop.supply.preprocesses = epoch, True
        request = Request(train=data, batch_size=self._batch_size, max_steps=1)
        loop.supply.build_model(request, "train")
        setup = loop.run.setup
        self.stash.add([*setup.weights(), *setup.random_states(), *setup.metric_variables()])
        return loop.supply.open(request, "train")

    def twin(self, each_step: Callable[[Trainer], None] = lambda _: None, **changes: Any) -> Trainer:
        """The same steps and model, with new optimizers and without callbacks or files."""
        trainer, options = self.trainer, self.trainer._loop.run.options
        twin = copy.copy(trainer)

        def before_step(*_: Any, **__: Any) -> None:
            self.stash.add(twin._loop.run.runners["train"].forward.written)  # type: ignore[union-attr]

        hooks = keras.callbacks.LambdaCallback(
            on_batch_begin=before_step, on_batch_end=lambda *_, **__: each_step(twin)
        )
        quiet = {"run_dir": None, "verbose": 0, "tensorboard": False, "profile": None, "unpack": None}
        plain = {"callbacks": [hooks], "saving": Saving(), "on_nan": "raise", "seed": options.seed or 0}
        options = dataclasses.replace(options, **{**quiet, **plain, **changes})
        vars(twin.model).update({name: self._copy(own) for name, own in self._own_optimizers.items()})
        learner = trainer._learner
        copies = {name: self._copy(updater.given) for name, updater in learner.updaters.items()}
        twin._learner = Learner(twin, options.objective(learner.objective.loss, copies.get("")))
        twin._learner.models.update(learner.models)
        for name, updater in learner.updaters.items():
            if name:
                twin._learner.updaters[name] = Updater(
                    copies[name], twin._learner.replicas, updater.loss_scale.is_wrapped
                )
            twin._learner.updaters[name].stands_for = updater.given
        twin._loop = Loop(Run(twin._learner, options))
        twin._loop.supply.preprocesses = False  # It is given batches that have been read.
        twin._record_settings()
        return twin

    def _copy(self, optimizer: Any) -> Any:
        inner = compat.inner_optimizer(optimizer)
        with self.trainer._learner.replicas.scope():
            twin = compat.clone_optimizer(inner, same_rate=True)
            return twin if inner is optimizer else keras.mixed_precision.LossScaleOptimizer(twin)


@contextlib.contextmanager
def scratch(trainer: Trainer, batch_size: int) -> Iterator[Scratch]:
    if not isinstance(trainer, Trainer):
        raise TypeError(f"trainer must be a tftrain.Trainer; got {arguments.describe(trainer)}.")
    if trainer._learner.replicas.workers.count > 1:
        raise ValueError("Run the diagnostics in one process, not on several workers.")
    trainer._training_loop()
    held = vars(trainer.model)
    names = [
        "optimizer",
        "history",
        "stop_training",
        *(n for n, value in held.items() if compat.is_keras_optimizer(value)),
    ]
    before = {name: held[name] for name in names if name in held}
    flags = [(layer, layer.trainable) for layer, _ in trainer._loop.run.frozen]
    try:
        with Stash() as stash, borrowed_globals(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # What a trial would warn of is in its result.
            yield Scratch(trainer, stash, batch_size)
    finally:
        for name in names:
            held.pop(name, None)
        held.update(before)
        for layer, trainable in flags:
            freezing.set_trainable(layer, trainable)


def read(source: Source, limit: int) -> Iterator[tuple[Any, Any, Any]]:
    """Copies of the first batches, as (x, y, sample_weight)."""
    with contextlib.closing(source.read(0)) as reader:  # type: ignore[type-var]
        for batch in itertools.islice(reader, limit):
            leaves = (leaf.copy() if isinstance(leaf, np.ndarray) else leaf for leaf in batch.leaves)
            yield batches.rebuild(batch.form.layout, leaves)


def latest_loss_reader(losses: list[float]) -> Callable[[Trainer], None]:
    """An `each_step` that appends each step's own loss, where the logs hold the mean so far."""
    before = [0.0, 0]

    def record(twin: Trainer) -> None:
        means = twin._loop.run.progress.means
        if "loss" in means.latest:  # A model's own step logs a running mean.
            total = means.latest["loss"] * means.samples
            losses.append((total - before[0]) / (means.samples - before[1]))
            before[:] = total, means.samples
        else:
            losses.extend(twin._loop.calls.latest.get("loss", np.zeros(0)).tolist())

    return record
