"""Where the time goes."""

import contextlib
import time
from collections.abc import Iterator

_REMEDIES = {
    "data": "Load in parallel (workers= of a PyDataset, num_parallel_calls= in tf.data), or cache the batches.",
    "callbacks": "Do their work less often, and avoid batch hooks, which cost a dispatch each step.",
    "validation": "Validate on fewer batches with val_steps=, or less often.",
    "saving": "Save less often (every_steps=, longer epochs), or to a faster disk.",
    "tracing": "Keep the values that the loss reads in variables, and pad batches to one shape.",
}
_WORTH_A_WORD_SECONDS = 0.5


class Timings:
    """Seconds by activity. Time in a nested activity counts only there."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(("compute", *_REMEDIES), 0.0)
        self.samples = 0
        self._nested = 0.0
        self._advised = False
        self._epochs_with_tracing = 0

    @contextlib.contextmanager
    def __call__(self, activity: str) -> Iterator[None]:
        outer, self._nested, start = self._nested, 0.0, time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.seconds[activity] += elapsed - self._nested
            self._nested = outer + elapsed

    def report(self, since: dict[str, float] | None = None) -> dict[str, float]:
        """The seconds, the samples, and the training samples a second without tracing and validation."""
        report = {**self.seconds, "samples": self.samples}
        report = {name: value - (since or {}).get(name, 0) for name, value in report.items()}
        busy = report["compute"] + report["data"] + report["callbacks"]
        return {**report, "samples_per_second": report["samples"] / busy if busy else 0.0}

    def advice(self, epoch: dict[str, float]) -> str | None:
        """One sentence, once, when something other than compute has taken most of the time."""
        self._epochs_with_tracing += epoch["tracing"] > 0.02
        totals = dict(self.seconds)
        if self._epochs_with_tracing < 4:  # Every run has to trace a few times.
            del totals["tracing"]
        largest = max(totals, key=lambda name: totals[name])
        if self._advised or largest == "compute" or totals[largest] < _WORTH_A_WORD_SECONDS:
            return None
        self._advised = True
        what, remedy = largest.replace("data", "waiting for data"), _REMEDIES[largest]
        return f"{totals[largest] / sum(totals.values()):.0%} of the time goes to {what}. {remedy}"
