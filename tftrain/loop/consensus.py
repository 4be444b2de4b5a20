"""What all workers decide together: how many steps come next, and whether to stop."""

import math
import time
from typing import NamedTuple

from tftrain.errors import DataError
from tftrain.run.run import Run
from tftrain.support.signals import Requested, Signals


class Vote(NamedTuple):
    steps: int
    data_ended: bool
    out_of_time: bool


class Consensus:
    def __init__(self, run: Run) -> None:
        self._run, self.signals = run, Signals()
        self.limit_time(math.inf)

    def limit_time(self, deadline: float) -> None:
        """The limit holds only once a step has run, so that a call always gets somewhere."""
        self._deadline, self._first_step = deadline, self._run.progress.step

    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline and self._run.progress.step > self._first_step

    def wants_to_stop(self) -> bool:
        return self.has_signal() or self.is_out_of_time()

    def has_signal(self) -> bool:
        return bool(self.signals.received)

    def agree(self, steps: int = 0, data_ended: bool = False) -> Vote:
        """This is where a signal, or a hook's exception, takes effect."""
        self._run.callbacks.raise_failure()
        vote = self.share(steps, data_ended)
        if self.signals.received:
            raise Requested
        return vote

    def share(self, steps: int = 0, data_ended: bool = False) -> Vote:
        """Also a signal, a callback's request to stop, and the chief's rate."""
        model, learner, vote = self._run.model, self._run.learner, Vote(steps, data_ended, self.is_out_of_time())
        if learner.replicas.workers.count == 1:
            return vote
        own = (*vote, self.signals.received, bool(getattr(model, "stop_training", False)), learner.rate.read())
        counts, ended, out_of_time, signals, stops, rates = zip(*learner.replicas.workers.gather(own), strict=True)
        self.signals.received, model.stop_training = max(signals), any(stops)
        learner.rate.write(rates[0])
        if any(ended) and max(counts):
            raise DataError("The data ended on one worker but not on another. All must get the same batches.")
        return Vote(min(counts), all(ended), any(out_of_time))
