"""The inner loops: steps in calls of about a quarter of a second, with batch hooks where someone listens."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

import numpy as np

from tftrain.data.feed import Chunk, Feed
from tftrain.engine import guard
from tftrain.engine.runner import Dispatch
from tftrain.engine.stash import Stash
from tftrain.errors import DataError
from tftrain.reporting.reporter import Reporter
from tftrain.run.progress import Means
from tftrain.run.run import Run
from tftrain.support.signals import Requested, Signals

SECONDS_A_CALL = 0.25


class Vote(NamedTuple):
    """What a worker can and wants to do next."""

    steps: int = 0
    data_ended: bool = False
    out_of_time: bool = False


class Stepper:
    """Runs chunks through the compiled steps, for training and for validation."""

    def __init__(self, run: Run, reporter: Reporter, signals: Signals) -> None:
        self._run, self._reporter, self._signals = run, reporter, signals
        self._steps_a_call = {"train": 1, "val": 1}
        self._compiles = False

    def wait_for(self, feed: Feed, deadline: float = math.inf) -> Chunk | None:
        def give_up() -> bool:
            return bool(self._signals.received) or time.monotonic() >= deadline

        with self._reporter.timings("data"):
            return feed.next_chunk(give_up)

    def prepare(self, role: str, chunk: Chunk, position: int) -> int:
        """Trace what the chunk needs, and return how many of its steps the next call should run."""
        with self._reporter.timings("tracing"):
            self._compiles = self._run.runners[role].prepare(chunk, opens_pass=position == 0)
        return 1 if self._compiles else min(self._steps_a_call[role], chunk.stop - chunk.start)

    def call(self, role: str, chunk: Chunk, call: Dispatch) -> tuple[np.ndarray, dict[str, float]]:
        began = time.perf_counter()
        with self._reporter.timings("tracing" if self._compiles else "compute" if role == "train" else "validation"):
            result = self._run.runners[role].run(chunk, call)
        pace = (time.perf_counter() - began) / len(result[0])
        self._steps_a_call[role] = 1 if self._compiles else max(1, int(SECONDS_A_CALL / pace))
        return result

    def agree(self, vote: Vote) -> Vote:
        """The decision of all workers. This is where a signal, or a hook's exception, takes effect."""
        run = self._run
        run.hooks.raise_failure()
        vote = self.share(vote)
        if self._signals.received:
            raise Requested
        return vote

    def share(self, vote: Vote) -> Vote:
        run, model = self._run, self._run.setup.model
        workers = run.setup.replicas.workers
        if workers.count == 1:
            return vote
        own = (*vote, self._signals.received, bool(getattr(model, "stop_training", False)), run.rate.read())
        steps, ended, out_of_time, signals, stops, rates = zip(*workers.gather(own), strict=True)
        self._signals.received, model.stop_training = max(signals), any(stops)
        run.rate.write(rates[0])
        if any(ended) and max(steps):
            raise DataError("The data ended on one worker but not on another. All must get the same batches.")
        return Vote(min(steps), all(ended), any(out_of_time))

    def emit(self, hook: str, *args: object) -> None:
        if self._run.hooks.listens(hook):
            with self._reporter.timings("callbacks"), self._run.lending_metrics():
                self._run.hooks.emit(hook, *args)

    def evaluate(self, feed: Feed, role: str) -> dict[str, float]:
        """One pass of `val_step`, which leaves the training's metrics and random state as they were."""
        run, runner, means = self._run, self._run.runners["val"], Means()
        with_hooks = role == "val"
        per_batch = with_hooks and run.hooks.listens("on_test_batch_begin", "on_test_batch_end")
        self._reporter.begin_pass(role, 0, feed.length)
        with Stash() as stash:
            stash.add_metrics(run.setup.metric_objects())
            run.setup.reset_metrics()
            if with_hooks:
                run.means = means
                self.emit("on_test_begin", {})
            runner.refresh()
            feed.read_to(math.inf)
            while True:
                chunk, position = self.wait_for(feed), feed.position
                steps = 0 if chunk is None else self.prepare("val", chunk, position)
                steps = self.agree(Vote(min(steps, 1) if per_batch else steps, feed.ended)).steps
                if chunk is None or runner.forward is None:
                    break
                stash.add(runner.forward.written)
                if per_batch:
                    self.emit("on_test_batch_begin", position, {})
                records, results = self.call("val", chunk, Dispatch(steps, run.progress.epoch, run.progress.step))
                feed.advance(chunk, steps)
                means.add(
                    runner.forward.columns,
                    records[:, guard.VALUES :],
                    chunk.form.samples,
                    runner.forward.running,
                )
                means.latest.update(results)
                self._reporter.display.update(feed.position, means.result())
                if per_batch:
                    self.emit("on_test_batch_end", position, means.result())
        if with_hooks:
            self.emit("on_test_end", means.result())
        return means.result()
