"""Passes what happens in a run on to the screen, the text log and TensorBoard."""

import logging
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from tftrain.compat.types import Graph
from tftrain.history import History
from tftrain.reporting.display import choose_display, format_logs, one_line
from tftrain.reporting.tensorboard import EventFiles
from tftrain.reporting.timing import Timings
from tftrain.storage import atomic

NORM = "gradient_norm"
LOGGER = logging.getLogger("tftrain")
_FORMAT = logging.Formatter("%(asctime)s %(message)s")


class Reporter:
    def __init__(self) -> None:
        self._verbose: int | str = 0
        self.display = choose_display(0)
        self.timings = Timings()
        self.events: EventFiles | None = None
        self._log_every = 1
        self._plan: str | None = None
        self.latest: Mapping[str, np.ndarray] = {}  # The values of the latest steps.
        self._file: Path | None = None
        self._title = ""
        self._epoch_began, self._epoch_timings = time.perf_counter(), self.timings.report()
        self._steps = 0
        self._last_line = 0, self.timings.report()
        self._best: dict[str, tuple[float, int]] = {}
        self._history, self._epochs_seen = History(), 0  # That the best values are of.
        self._profiling = False

    def configure(self, verbose: int | str, log_every: int) -> None:
        if verbose != self._verbose:
            self._verbose, self.display = verbose, choose_display(verbose)
        self._log_every = log_every

    def log_to(self, path: Path) -> None:
        self._file = path

    def log(self, message: str) -> None:
        LOGGER.info("%s", message)
        if self._file is not None:
            line = _FORMAT.format(logging.makeLogRecord({"msg": one_line(message)}))
            # Opened for each line, so that a folder that was made anew gets a new file.
            with atomic.side_file(self._file), self._file.open("a", encoding="utf-8") as file:
                file.write(line + "\n")

    def say(self, message: str) -> None:
        self.display.say(message)
        self.log(message)

    def begin_epoch(self, epoch: int, epochs: int | None) -> None:
        self._title = f"Epoch {epoch + 1}" + (f"/{epochs}" if epochs else "")
        self._epoch_began, self._epoch_timings = time.perf_counter(), self.timings.report()

    def begin_pass(self, role: str, position: int, length: int | None) -> None:
        titles = {"train": self._title, "data": "Evaluating", "replay": "Replaying"}
        self.display.start(titles.get(role, f"{self._title} {role}"), position, length)

    def traced(self, plan: str | None, graph: Graph | None) -> None:
        if plan != self._plan:
            self._plan = plan
            self.log(f"The steps run as {plan}.")
        if self.events is not None and graph is not None:
            self.events.graph(graph)

    def steps_to_next_line(self, step: int) -> int | None:
        wanted = self._file is not None or LOGGER.isEnabledFor(logging.INFO)
        return self._log_every - step % self._log_every if wanted else None

    def steps_ran(
        self, step: int, position: int, samples: int, values: Mapping[str, np.ndarray], logs: Mapping[str, float]
    ) -> None:
        """`values` has those of each step up to `step`, and `logs` the epoch's means so far."""
        names, rows = list(values), np.stack(list(values.values()), axis=1)
        self._steps, self.latest = self._steps + len(rows), values
        self.timings.samples += samples
        self.display.update(position, logs)
        if self.events is not None:
            for number, row in enumerate(rows.tolist(), start=step - len(rows) + 1):
                self.events.scalars("train", number, dict(zip(names, row, strict=True)), "step_")
        if len(rows) and self.steps_to_next_line(step) == self._log_every:
            self._log_step(step, dict(zip(names, rows[-1], strict=True)), logs)

    def validated(self, step: int, logs: Mapping[str, float]) -> None:
        self.log(f"Step {step}  {format_logs(logs)}")
        if self.events is not None:
            self.events.scalars("validation", step, {n.removeprefix("val_"): v for n, v in logs.items()}, "step_")

    def summarise_steps(self, step: int, logs: Mapping[str, float], history: History) -> None:
        """After a validation within an epoch, with the training's means since the last one."""
        recent = {name: values[-1] for name, values in history.steps.items() if name != "step"}
        self.display.summarise(f"Step {step}  {format_logs({**recent, **logs})}", history)

    def end_epoch(self, logs: Mapping[str, float], history: History, mode: Callable[[str], str | None]) -> None:
        timings = self.timings.report(since=self._epoch_timings)
        speed = f"{time.perf_counter() - self._epoch_began:.1f} s  {timings['samples_per_second']:,.0f} samples/s"
        line = f"{self._title}  {format_logs(logs)}  {speed}"
        self.display.summarise(line, history)
        spent = ", ".join(f"{name} {timings[name]:.2f} s" for name in self.timings.seconds)
        self.log(f"{line}  ({spent})  best so far: {self._best_so_far(history, mode)}")
        if self.events is not None:
            epoch = history.epoch[-1] + 1
            validation = {name[4:]: value for name, value in logs.items() if name.startswith("val_")}
            self.events.scalars("train", epoch, {n: v for n, v in logs.items() if n[:4] != "val_"}, "epoch_")
            self.events.scalars("train", epoch, timings, "time/")
            if validation:
                self.events.scalars("validation", epoch, validation, "epoch_")
        if advice := self.timings.advice(timings):
            self.say(advice)

    def write_events(self, folder: Path | None, sizes: Mapping[str, int] | None) -> None:
        """To `folder`, or nowhere. With `sizes`, what was logged beyond them is cut off first."""
        if self.events is not None and (folder is None or sizes is not None):
            self.events.close()
            self.events = None
        if folder is not None and self.events is None:
            self.events = EventFiles(folder, sizes)

    def profile(self, folder: Path, wanted: bool) -> None:
        """Start or stop TensorBoard's profiler."""
        if wanted and not self._profiling:
            tf.profiler.experimental.start(str(folder))
        elif self._profiling and not wanted:
            tf.profiler.experimental.stop()
        self._profiling = wanted

    def close(self, phase_ended: bool) -> None:
        """When a call returns, nothing is left unwritten."""
        self.display.close(phase_ended)
        self.profile(Path(), wanted=False)
        if self.events is not None:
            self.events.flush()
            if phase_ended:
                self.events.close()

    def _log_step(self, step: int, current: Mapping[str, float], means: Mapping[str, float]) -> None:
        (steps_before, before), now = self._last_line, self.timings.report()
        self._last_line = self._steps, now
        values = [
            f"{name} {current[name]:.4g} ({mean:.4g})" if name in current else f"{name} ({mean:.4g})"
            for name, mean in means.items()
            if name != "learning_rate"
        ]
        values += [f"{NORM} {current[NORM]:.4g}"] if NORM in current and NORM not in means else []
        for label, name in (("step time", "compute"), ("data time", "data")):
            recent = (now[name] - before[name]) / (self._steps - steps_before)
            values.append(f"{label} {recent * 1e3:.2f} ms ({now[name] / self._steps * 1e3:.2f})")
        self.log(f"{self._title}  step {step}  lr {current['learning_rate']:.4g}  {'  '.join(values)}")

    def _best_so_far(self, history: History, mode: Callable[[str], str | None]) -> str:
        if history is not self._history:
            self._best, self._history, self._epochs_seen = {}, history, 0
        for name, values in history.history.items():
            sign = {"min": 1, "max": -1}.get(mode(name) or "", 0)
            for index in range(self._epochs_seen, len(values)) if sign else ():
                if sign * values[index] < sign * self._best.get(name, (sign * np.inf,))[0]:
                    self._best[name] = values[index], history.epoch[index]
        self._epochs_seen = len(history.epoch)
        return ", ".join(f"{name} {value:.4g} (epoch {epoch + 1})" for name, (value, epoch) in self._best.items())
