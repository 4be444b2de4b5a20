"""One call of compiled training steps, and the bookkeeping around it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tftrain.checkpoint import state as snapshot
from tftrain.checkpoint.saver import Keeper
from tftrain.data import batches
from tftrain.data.feed import Chunk, Feed
from tftrain.engine import guard
from tftrain.engine.runner import Dispatch
from tftrain.errors import NonFiniteError, warn
from tftrain.loop import nonfinite as faults
from tftrain.loop.evaluation import Stepper
from tftrain.reporting.reporter import Reporter
from tftrain.run.progress import by_name
from tftrain.run.run import Run
from tftrain.storage.folder import TENSORBOARD


class TrainingCalls:
    def __init__(self, run: Run, stepper: Stepper, keeper: Keeper, reporter: Reporter) -> None:
        self._run, self._stepper, self._keeper, self._reporter = run, stepper, keeper, reporter
        self._checked_forward: Any = None
        self._logged_mode: str | None = None
        self.latest: dict[str, np.ndarray] = {}

    def check_again(self) -> None:
        """A new call of `fit` may bring other monitors, or a state that waits for the traced step."""
        self._checked_forward = None

    def plan(self, chunk: Chunk, steps_left: float, validates: bool) -> int:
        """How many steps the next call may run: up to the next thing that has to happen between two."""
        run, step = self._run, self._run.progress.step
        steps = self._stepper.prepare("train", chunk, run.progress.position)
        if run.runners["train"].forward is not self._checked_forward:
            self._after_tracing(validates)
        limits = [steps, steps_left, self._keeper.steps_to_next_save(), self._reporter.steps_to_next_line(step)]
        if run.hooks.listens("on_train_batch_begin", "on_train_batch_end"):
            limits.append(1)
        if run.options.profile:
            first, last = run.options.profile
            limits += [edge - step for edge in (first - 1, last) if edge > step]
            if self._keeper.writer:
                self._reporter.profile(self._keeper.writer.path / TENSORBOARD, first - 1 <= step < last)
        return int(min(filter(None, limits)))

    def _after_tracing(self, validates: bool) -> None:
        """What has to wait for the step to be traced, and still comes before it runs."""
        run, runner = self._run, self._run.runners["train"]
        assert runner.forward is not None
        if "others" in run.pending and (why := runner.forward.unsaveable_state()):
            warn(f"The run goes on, but not exactly as an uninterrupted one: {why}.")
        if run.pending.get("metrics") is not None and run.progress.position and runner.forward.python_metrics:
            warn(
                f"What {', '.join(runner.forward.python_metrics)} collected in Python before the stop is not "
                "saved, so this epoch's value may cover only its remaining batches."
            )
        snapshot.restore_traced(run)
        names = runner.forward.names()
        open_ended = (
            run.hooks.may_add_logs() or runner.forward.python_metrics or (validates and not run.setup.steps_log_alike())
        )
        names += [*(f"val_{name}" for name in names if validates), *run.logs(), "learning_rate"]
        if not open_ended and (missing := run.missing_monitor(names, "is never logged")):
            raise ValueError(missing)
        run.choose_monitor(names)
        if runner.plan.mode != self._logged_mode:
            self._logged_mode = runner.plan.mode
            self._reporter.log(f"The steps run as {runner.plan.mode}: {runner.plan.reason}.")
        if self._reporter.events and runner.forward.graph and not run.progress.step:
            self._reporter.events.graph(runner.forward.graph)
        self._checked_forward = runner.forward

    def run(self, feed: Feed, chunk: Chunk, steps: int) -> None:
        run, progress, forward = self._run, self._run.progress, self._checked_forward
        position, patience = progress.position, faults.patience(run.options.on_nan)
        self._stepper.emit("on_train_batch_begin", position, {})
        run.hooks.raise_failure()
        rates = run.rate.for_steps(progress.epoch, range(position, position + steps), feed.length)
        bad_in_a_row = min(progress.bad_in_a_row, patience - 1)

        run.consistent, run.means = False, progress.means
        records, results = self._stepper.call(
            "train", chunk, Dispatch(steps, progress.epoch, progress.step, position, rates, bad_in_a_row, patience)
        )
        steps = len(records)
        done, progress.bad_in_a_row = faults.read_statuses(records, bad_in_a_row, patience)
        fatal = chunk.batch(chunk.start + done) if done < steps else None
        good = records[:done, guard.STATUS] == guard.GOOD
        progress.means.add(forward.columns, records[:done][good, guard.VALUES :], chunk.form.samples, forward.running)
        progress.means.latest.update(results)
        if done and not math.isnan(rate := float(records[done - 1, guard.RATE])):
            progress.rate = rate
        run.rate.steps_ran(progress.epoch, position + min(done, steps - 1), feed.length)
        feed.advance(chunk, done)
        progress.position, progress.step = feed.position, progress.step + done
        progress.skipped += done - int(good.sum())
        run.consistent = True

        logs = run.logs()
        self._reporter.timings.samples += done * chunk.form.samples
        self._reporter.display.update(progress.position, logs)
        self.latest = by_name(["learning_rate", *forward.columns], records[:done, guard.RATE :])
        self._reporter.steps_ran(progress.step, self.latest, logs)
        for index in np.flatnonzero(~good):
            culprit = run.runners["train"].culprit(records[index])
            self._reporter.log(f"Skipped step {progress.step - done + index + 1}: {culprit} is not finite.")
        if fatal is not None:
            raise self._fault(batches.named_leaves(fatal), records[done])
        self._stepper.emit("on_train_batch_end", position, progress.means.result())
        progress.stopped = bool(run.setup.model.stop_training)

    def _fault(self, batch: dict[str, np.ndarray], record: np.ndarray) -> NonFiniteError:
        run, progress = self._run, self._run.progress
        path = self._keeper.save_batch(batch, progress.step + 1)
        where = progress.epoch + 1, progress.position + 1, progress.step + 1
        error = faults.error(batch, run.runners["train"].culprit(record), run.options.on_nan, *where, path)
        self._reporter.log(str(error))
        return error
