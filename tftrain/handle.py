"""What `fit_one_epoch` and the diagnostics may do with a `Trainer`, beyond its public interface."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from tftrain import compat
from tftrain.checkpoint import state
from tftrain.compat.types import Losses, Optimizer
from tftrain.data.sources import Source
from tftrain.engine.forward import Forward
from tftrain.engine.learner import Learner
from tftrain.loop import epochs
from tftrain.loop.open_run import OpenRun
from tftrain.run.options import Options
from tftrain.run.progress import Progress
from tftrain.run.request import Request
from tftrain.support.types import Logs, State
from tftrain.trainer import Trainer


class Handle:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self._run = trainer, trainer._open_run
        self.learner: Learner = self._run.learner

    @property
    def options(self) -> Options:
        return self._run.options

    @property
    def progress(self) -> Progress:
        return self._run.progress

    @property
    def trace(self) -> Forward:
        """Of the training step, once it has been traced."""
        forward = self._run.runners["train"].forward
        assert forward is not None
        return forward

    def latest_losses(self) -> list[float]:
        """Of each step of the latest dispatch."""
        return list(map(float, self._run.reporter.latest.get("loss", ())))

    def configure(self, loss: Losses, optimizer: Optimizer | str | None, options: Options) -> None:
        self.learner.configure(options.objective(loss, optimizer))
        self._run.configure(options)

    def train(self, request: Request) -> Logs:
        epochs.train(self._run, request)
        return self._run.last_logs()

    def release(self) -> None:
        """Free the folder, without ending the phase."""
        self._run.saver.wait(release=True)

    def open_data(self, request: Request, epoch: int) -> Source:
        """As training would read it in that epoch. It is for a twin, whose progress it moves."""
        self._run.move_to_epoch(epoch)
        self._run.cursor.build_model(request, "train")
        return self._run.cursor.open(request, "train")

    def capture(self) -> State:
        return state.capture(self._run, compat.read)

    def twin(self, **changes: Any) -> Handle:
        """The same steps and models with other options, and with unused copies of the optimizers."""
        twin, options = copy.copy(self.trainer), dataclasses.replace(self.options, **changes)
        with self.learner.replicas.scope():
            copies = {name: compat.unused_copy(updater.given) for name, updater in self.learner.updaters.items()}
        learner = Learner(twin, options.objective(self.learner.objective.loss, copies.get("")))
        learner.models.update(self.learner.models)
        learner.variables.update(self.learner.variables)
        for name, updater in self.learner.updaters.items():
            if name:
                learner.add_optimizer(name, copies[name])
            learner.updaters[name].stands_for = updater.given
        twin._learner, twin._open_run = learner, OpenRun(learner, options)
        return Handle(twin)
