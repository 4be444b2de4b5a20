"""The loop. An epoch's order of events is: steps, validation, callbacks, history, weights, state, pruning."""

from __future__ import annotations

import contextlib
import math
import numbers
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from tftrain.checkpoint.opening import Opener
from tftrain.checkpoint.saver import Keeper
from tftrain.data.feed import Feed
from tftrain.errors import CheckpointError, NonFiniteError, warn
from tftrain.loop.cursor import Supply
from tftrain.loop.dispatch import TrainingCalls
from tftrain.loop.evaluation import Stepper, Vote
from tftrain.reporting.reporter import Reporter
from tftrain.reporting.viewer import BatchViewer
from tftrain.run import freezing
from tftrain.run.options import Request
from tftrain.run.run import Run, same_arrays
from tftrain.storage import weights
from tftrain.storage.folder import BEST, LAST
from tftrain.support.signals import SecondInterrupt, Signals


class Loop:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.reporter = Reporter(run.options.verbose if run.setup.replicas.is_chief else 0, run.options.log_every)
        self.keeper = Keeper(run, self.reporter)
        self.opener = Opener(run, self.keeper, self.reporter)
        self.supply = Supply(run)
        self.signals = Signals()
        self.stepper = Stepper(run, self.reporter, self.signals)
        self.calls = TrainingCalls(run, self.stepper, self.keeper, self.reporter)
        self.request = Request()
        self.in_phase = False
        self._time_limit = math.inf
        self._deadline = math.inf  # The time limit, once a step has run: a call always gets somewhere.
        self._compiled_optimizer: Any = None
        self._lent_optimizer: Any = None

    @contextlib.contextmanager
    def call(self, request: Request) -> Iterator[None]:
        """Open the run. However the call ends, what has been trained is on disk afterwards."""
        self.request, self._deadline = request, math.inf
        self._time_limit = time.monotonic() + (request.max_time or math.inf)
        self.supply.check(request)
        self.supply.build_model(request, "train")
        self.run.setup.follow_model()
        with self.signals.deferred(), self._tidily():
            if not self.opener.open(request):
                self.supply.reset()
                self.in_phase = False
            if not self.in_phase:
                self.calls.check_again()
            try:
                yield
            except BaseException as error:
                self._save_after(error)
                raise

    @contextlib.contextmanager
    def _tidily(self) -> Iterator[None]:
        goes_on = False
        try:
            yield
            goes_on = self.in_phase
        finally:
            self.reporter.close(phase_ended=not goes_on)
            self.keeper.wait(release=not goes_on)

    def _has_work(self) -> bool:
        progress, request = self.run.progress, self.request
        if progress.epoch >= (request.epochs or math.inf) or (progress.stopped and not progress.begun):
            return False
        return progress.step < (request.max_steps or math.inf) or (progress.begun and not progress.ended)

    def all_epochs(self) -> None:
        if not self._has_work():
            self._finish_without_work()
        while self._has_work() and not self._is_out_of_time() and self._epoch():
            pass
        self._end_phase()

    def one_epoch(self) -> None:
        if self._has_work():
            self._epoch()
        else:
            self._finish_without_work()
        if not self._has_work():
            self._end_phase()

    def skip_to(self, epoch: int) -> None:
        """The classic loop may leave epochs out, as after an early stop of its first phase."""
        self.supply.drop_feed()
        self.supply.finish_epoch()
        self.run.runners["train"].end_group()
        self.run.pending.pop("metrics", None)
        self.run.progress.finish_epoch()
        self.run.progress.epoch = epoch

    def close(self) -> None:
        if self.in_phase:
            with self._tidily():
                self.opener.reacquire()
                self._end_phase()

    def evaluate(self, request: Request) -> dict[str, float]:
        self.supply.build_model(request, "data")
        self.run.setup.follow_model()
        if not self.in_phase:
            self.run.setup.warn_of_bypassed_methods()
        source = self.supply.open(request, "data")
        with self.signals.deferred(), contextlib.ExitStack() as on_exit:
            on_exit.callback(self.reporter.display.close)
            if self.in_phase:
                on_exit.enter_context(self.run.averaged())
            return self.stepper.evaluate(on_exit.enter_context(contextlib.closing(self.supply.feed_of(source))), "data")

    def _finish_without_work(self) -> None:
        progress, request = self.run.progress, self.request
        if not progress.ended and not progress.begun and (progress.stopped or progress.epoch == request.epochs):
            self._begin_phase(None)  # Only its end is missing.
        over = "run from epoch 0" if request.classic else "pass resume=False"
        if progress.stopped:
            self.run.setup.model.stop_training = True
            more = "begin a new phase" if request.classic else "pass a state's path as resume="
            why = f"stopped early after epoch {progress.epoch}. To go on regardless, {more}"
        else:
            limit = request.spelling("epochs") if progress.epoch >= (request.epochs or math.inf) else "max_steps"
            why = f"has done {progress.epoch} epochs and {progress.step} steps. To extend it, raise {limit}"
        self.reporter.say(f"Nothing to train: this run {why}; to start over, {over}.")

    def _epoch(self) -> bool:
        """Train to the end of the epoch. False if a limit came first."""
        run, request, progress = self.run, self.request, self.run.progress
        freezing.apply(run.frozen, progress.epoch)
        run.setup.follow_model()
        run.check_rate_writers()
        source = self.supply.unfinished_source(request) or self.supply.open(request, "train")
        self._begin_phase(source.length())
        self.reporter.begin_epoch(progress.epoch, request.epochs)
        self._begin_epoch()
        feed = self.supply.training_feed(request, source)
        progress.position = feed.position
        finished = self._train(feed)
        feed.pause()
        if finished:
            self._end_epoch(feed)
        return finished

    def _begin_phase(self, steps: int | None) -> None:
        run, model = self.run, self.run.setup.model
        states = run.pending.pop("callbacks", None)
        if not self.in_phase:
            weights.warn_of_untracked(model)
            run.setup.warn_of_bypassed_methods()
            run.put_back_trained_weights()
            if states is None and run.progress.step:
                states = run.hooks.get_states()
        if not self.in_phase or vars(model).get("optimizer") is not self._lent_optimizer:
            self._compiled_optimizer = vars(model).get("optimizer")
        if "" in run.setup.updaters:
            vars(model)["optimizer"] = self._lent_optimizer = run.setup.updaters[""].given
        vars(model).update(history=run.history, stop_training=run.progress.stopped)
        if len(run.hooks.begun) != len(run.hooks.callbacks) or states is not None or not self.in_phase:
            run.settle_modes()
        for viewer in (callback for callback in run.hooks.callbacks if isinstance(callback, BatchViewer)):
            viewer._attach(run.options.run_dir, self.reporter.events)
        params = {"epochs": self.request.epochs, "steps": steps, "verbose": int(run.options.verbose != 0)}
        with self.reporter.timings("callbacks"):
            run.hooks.begin(params, states or {}, run.progress.epoch, run.new_phase)
        self.in_phase, run.new_phase, run.progress.ended = True, False, False

    def _end_phase(self) -> None:
        """The state keeps the weights as trained, beside the averaged or best ones that the model ends with."""
        if not self.in_phase:
            return
        run, progress = self.run, self.run.progress
        if progress.position:
            with run.averaged() as averaged:
                self.keeper.stage_weights([LAST], averaged)
            self.keeper.commit()
        may_replace = run.replaces_weights_at_end() or run.hooks.listens("on_train_end")
        trained = run.read_weights() if may_replace else []
        self.run.consistent = False
        run.finalize_weights()
        with self.reporter.timings("callbacks"), run.lending_metrics():
            run.hooks.end(run.last_logs())
        if may_replace and not same_arrays(trained, final := run.read_weights()):
            run.replaced = trained, final
        self.run.consistent, self.in_phase, progress.ended = True, False, True
        if self._compiled_optimizer is not None and vars(run.setup.model)["optimizer"] is self._lent_optimizer:
            vars(run.setup.model)["optimizer"] = self._compiled_optimizer
        if self.keeper.has_unsaved_steps() or run.replaced:
            self._save_state()
        run.hooks.raise_failure()

    def _is_out_of_time(self) -> bool:
        return self.stepper.agree(Vote(out_of_time=time.monotonic() >= self._deadline)).out_of_time

    def _begin_epoch(self) -> None:
        run, progress = self.run, self.run.progress
        resumed = (run.rate.get_state(), run.hooks.get_states()) if progress.begun else None
        if not progress.begun:
            progress.order = self.request.batch_size_at(progress.epoch), self.request.shuffle
            run.rate.begin_epoch(progress.epoch)
            run.setup.reset_metrics()
            run.means = progress.means
        self.stepper.emit("on_epoch_begin", progress.epoch, {})
        if resumed:  # The hook has had its effect on this epoch before.
            run.rate.set_state(resumed[0])
            run.hooks.set_states(resumed[1])
        progress.begun = True
        run.hooks.raise_failure()
        run.setup.follow_model()
        run.runners["train"].refresh()
        run.note_trainable()

    def _train(self, feed: Feed) -> bool:
        run, request, progress = self.run, self.request, self.run.progress
        self.reporter.begin_pass("train", feed.position, feed.length)
        while True:
            if self._validation_is_due() and feed.position != feed.length:
                self._validate_within_epoch(feed)
            steps_left = (request.max_steps or math.inf) - progress.step
            to_validation = request.val_every - progress.step % request.val_every if request.val_every else math.inf
            # Only one batch more tells whether data of unknown length has ended.
            feed.read_to(feed.position + min(to_validation, steps_left + (feed.length is None)))
            chunk = None if run.setup.model.stop_training else self.stepper.wait_for(feed, self._deadline)
            self.supply.check_replay(request)
            steps = self.calls.plan(chunk, steps_left, request.val is not None) if chunk and steps_left > 0 else 0
            vote = self.stepper.agree(Vote(steps, feed.ended, time.monotonic() >= self._deadline))
            progress.stopped = bool(run.setup.model.stop_training)
            if vote.data_ended or progress.stopped:
                return True
            if vote.out_of_time or steps_left <= 0 or chunk is None:
                return False
            self.keeper.raise_failure()
            if self.keeper.state_is_due():
                self._save_state()
            self.calls.run(feed, chunk, vote.steps)
            self._deadline = self._time_limit

    def _validation_is_due(self) -> bool:
        progress, every = self.run.progress, self.request.val_every
        return every is not None and progress.step % every == 0 and progress.step > progress.validated_step

    def _validate(self) -> dict[str, float]:
        with self.reporter.timings("validation"):
            source = self.supply.open(self.request, "val")
            with contextlib.closing(self.supply.feed_of(source)) as feed:
                logs = {f"val_{name}": value for name, value in self.stepper.evaluate(feed, "val").items()}
            self.run.hooks.raise_failure()
        self.supply.note_passes("val", source)
        if not math.isfinite(logs.get("val_loss", 0)):
            warn(f"val_loss is {logs['val_loss']} at step {self.run.progress.step}. It cannot become the best.")
        if self._validation_is_due():
            self.run.progress.validated_step = self.run.progress.step
            self.run.history._add_validation(self.run.progress.step, logs)
            self.reporter.validated(self.run.progress.step, logs)
        return logs

    def _validate_within_epoch(self, feed: Feed) -> None:
        feed.pause()
        with self.run.averaged() as averaged:
            logs = self._validate()
            with self.reporter.timings("saving"):
                self.keeper.stage_history()
                self.keeper.stage_weights([BEST] * self.run.improves(logs), averaged)
                self.keeper.commit()
        self.reporter.begin_pass("train", feed.position, feed.length)

    def _end_epoch(self, feed: Feed) -> None:
        run, request, progress, epoch = self.run, self.request, self.run.progress, self.run.progress.epoch
        run.runners["train"].end_group()
        with run.averaged() as averaged:
            logs = {**run.logs(), **({} if request.val is None else self._validate())}
            if "learning_rate" in logs:
                logs["learning_rate"] = logs.pop("learning_rate")
            self.supply.drop_feed()
            self.run.consistent = False
            self.supply.note_passes("train", feed.source)
            self.supply.finish_epoch(feed.source)
            run.rate.write(progress.next_rate)
            logs = self._call_epoch_end(logs)
            progress.next_rate, progress.stopped = None, bool(run.setup.model.stop_training)
            run.history._add_epoch(epoch, logs)
            run.pending.pop("metrics", None)
            progress.finish_epoch()
            run.choose_monitor(logs)
            named = (epoch + 1) % request.save_period == 0 or not self._has_work()
            with self.reporter.timings("saving"):
                self.keeper.stage_epoch(epoch, logs, named, averaged)
        self.run.consistent = True
        self.reporter.end_epoch(logs, run.history, run.mode)
        is_last = not self._has_work() and not run.hooks.failed
        if is_last and run.replaces_weights_at_end():  # The state must hold both weights, so it waits for those.
            self.keeper.commit()
        else:
            progress.ended = is_last
            self._save_state()
        run.hooks.raise_failure()
        if len(run.history.epoch) == 1 and (missing := run.missing_monitor(logs, "the first epoch did not log")):
            warn(missing)  # No error, because a callback may add it only now and then.

    def _call_epoch_end(self, logs: dict[str, float]) -> dict[str, float]:
        """Returns the logs with the numbers that callbacks have added. Keras 2 adds the rate as "lr"."""
        shared: dict[str, Any] = dict(logs)
        self.stepper.emit("on_epoch_end", self.run.progress.epoch, shared)
        self.stepper.share(Vote())
        added = {
            str(name): float(value)
            for name, value in shared.items()
            if name not in (*logs, "lr") and (isinstance(value, numbers.Real) or _is_scalar_tensor(value))
        }
        return {**logs, **added}

    def _save_state(self) -> None:
        self.supply.note_position()
        self.keeper.save_state()

    def _save_after(self, error: BaseException) -> None:
        if self.supply.feed is not None:
            self.supply.feed.pause()
        if not self.run.consistent:
            # Steps may have run that the position does not count, so the next call goes on from the folder.
            self.run.consistent, self.opener.is_live = True, self.keeper.folder is None
            self.supply.drop_feed()
        elif not isinstance(error, (SecondInterrupt, CheckpointError)):
            if self.keeper.has_unsaved_steps() or isinstance(error, NonFiniteError):
                self._save_state()
            if self.keeper.writer and self.run.progress.step:
                self.reporter.display.close()
                self.reporter.say(f"Stopped after step {self.run.progress.step}. Run again to go on from there.")


def _is_scalar_tensor(value: Any) -> bool:
    return hasattr(value, "__array__") and np.ndim(value) == 0 and np.asarray(value).dtype.kind in "biuf"
