"""`check`: a short trial that finds what would otherwise show hours into a run."""

from __future__ import annotations

import contextlib
import itertools
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tftrain import compat
from tftrain.compat.types import Data
from tftrain.data import batches, loading, sources
from tftrain.data.indexed import IndexedSource
from tftrain.data.loader_state import has_state
from tftrain.data.sources import Source
from tftrain.diagnostics import against_keras, targets
from tftrain.diagnostics.scratch import Scratch, latest_loss_reader, read, scratch
from tftrain.engine.stash import Stash
from tftrain.errors import NonFiniteError
from tftrain.handle import Handle
from tftrain.run.final_weights import same_arrays
from tftrain.run.request import Request
from tftrain.storage import weights
from tftrain.trainer import Trainer

_BATCHES = 12
_REPEATS = 20


class Finding(NamedTuple):
    kind: str
    message: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.message} {self.remedy}"


class Report(tuple[Finding, ...]):
    """The findings; none when all is well."""

    def __repr__(self) -> str:
        return "\n".join(f"- {finding}" for finding in self) or "No problem found."


def check(trainer: Trainer, train: Data, val: Data | None = None, *, batch_size: int = 32) -> Report:
    """Tries a set-up on a few batches, and returns a tuple of findings, each with a `kind`, `message` and `remedy`.

    The model, the optimizer and the run's folder are left as they were.

    Args:
        trainer: The trainer to try.
        train: Its training data.
        val: Its validation data.
        batch_size: For arrays.

    Example:
        print(tftrain.check(trainer, train))
    """
    with scratch(trainer, batch_size) as trial:
        return Report(dict.fromkeys(Finding(*problem) for problem in _problems(trial, train, val)))


def _problems(trial: Scratch, train: Data, val: Data | None) -> Iterator[targets.Problem]:
    learner, mend = trial.original.learner, "Mend that, and check again."
    try:
        source = trial.source(train)
        sample, seconds_a_batch = _timed_sample(source)
    except Exception as error:
        yield "data", f"The training data cannot be read: {_brief(error)}", mend
        return
    if names := compat.untracked_variables(trial.model):
        message = f"Keras does not track {', '.join(names)}, so it is neither trained nor saved."
        yield "untracked", message, "Make it with self.add_weight() or keras.Variable."
    try:
        yield from targets.problems(learner, sample[0][0], _targets(source, sample))
        step_seconds = yield from _learning(trial, sample[0])
        yield from _resuming(trial, sample)
        yield from against_keras.problems(trial, sample)
    except Exception as error:
        yield "train_step", f"A training step fails: {_brief(error)}", mend
        return
    yield from _round_trip(trial)
    if why := _why_data_is_inexact(trial, train, source):
        yield "resume", "A resumed run would not see the same batches.", f"The reason: {why}."
    limit = max(1.5 * step_seconds, 0.004)
    for epoch in (1, 2):  # A busy machine can spoil any one reading. Another epoch is less likely to be cached.
        if seconds_a_batch > limit:
            with contextlib.suppress(Exception):  # A generator may be used up.
                seconds_a_batch = min(seconds_a_batch, _timed_sample(trial.source(train, epoch))[1] or math.inf)
    if seconds_a_batch > limit:
        message = f"A batch takes {seconds_a_batch * 1e3:.0f} ms to load, and its step {step_seconds * 1e3:.1f} ms."
        yield "input", message, "Load in parallel (workers=, num_parallel_calls=), or cache the batches."
    for _, data in Request(train=train, val=val).val_sets.values():
        try:
            source = trial.source(data)
            sample = list(read(source, 2))
            yield from targets.problems(learner, sample[0][0], _targets(source, sample))
            if not np.isfinite(loss := trial.twin().trainer.evaluate(sample).get("loss", 0)):
                yield "val_step", f"The validation loss is {loss}.", "Look for NaN in the validation data."
        except Exception as error:
            yield "val_step", f"A validation step fails: {_brief(error)}", mend


def _brief(error: Exception) -> str:
    lines = [line.strip() for line in getattr(error, "message", str(error)).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines)[-400:]}"


def _timed_sample(source: Source) -> tuple[list[Any], float]:
    """The first batch is not timed: it pays for starting the pipeline."""
    timed = [(batch, time.perf_counter()) for batch in read(source, _BATCHES)]
    if not timed:
        raise source.too_short(0)
    return [batch for batch, _ in timed], (timed[-1][1] - timed[0][1]) / max(len(timed) - 1, 1)


def _targets(source: Source, sample: list[Any]) -> list[Any]:
    """All of them where they are at hand."""
    if isinstance(source.data, tuple) and not source.reading.format.transforms and len(source.data) > 1:
        leaves: list[Any] = []
        return [batches.rebuild(batches.flatten(source.data[1], leaves, batches.as_leaf), iter(leaves))]
    return [y for _, y, _ in sample]


def _learning(trial: Scratch, batch: Any) -> Any:
    """Repeats one batch, with the same dropout masks, and returns the seconds that a step takes."""
    losses: list[float] = []
    record, seeds, schedule = (
        latest_loss_reader(losses),
        Stash(trial.original.learner.random_states()),
        trial.original.options.schedule,
    )

    def each_step(twin: Handle) -> None:
        record(twin)
        seeds.put_back()

    peak = max(map(schedule, range(10))) if schedule else 0.0  # A warm-up may begin at 0.
    twin = trial.twin(each_step, schedule=schedule and (lambda _: peak), seed=None, accumulate=1)
    try:
        twin.trainer.fit([batch] * _REPEATS, epochs=1)
    except NonFiniteError:
        if not losses:
            raise
        losses.append(np.inf)
    trial.stash.put_back()
    if names := twin.trace.without_gradient:
        remedy = "Use them in the model's output, remove stop_gradient or rounding, or freeze them."
        yield "no_gradient", f"These weights get no gradient: {', '.join(names)}.", remedy
    if len(losses) > 1 and abs(losses[0]) > 1e-6:
        course = f"On one repeated batch the loss goes from {losses[0]:.4g} to {losses[-1]:.4g}."
        if losses[-1] > losses[0] + 2 * abs(losses[0]) + 1:
            yield "loss", course, "Lower the learning rate, or scale the inputs; find_lr suggests a rate."
        elif min(losses[1:]) >= losses[0] - 1e-9 * abs(losses[0]):
            yield "loss", course, "Check the learning rate (find_lr suggests one), and that the loss has a slope."
    return twin.trainer.timings["compute"] / max(len(losses) - 1, 1)


def _resuming(trial: Scratch, sample: list[Any]) -> Iterator[targets.Problem]:
    data = list(itertools.islice(itertools.cycle(sample), 7))
    with tempfile.TemporaryDirectory() as folder:
        straight = trial.twin(run_dir=folder)
        straight.trainer.fit(data, max_steps=3)
        (saved,) = (Path(folder) / "state").glob("*.state")
        straight.trainer.fit(data, max_steps=6)
        expected = straight.capture()
        trial.stash.put_back()
        resumed = trial.twin()
        resumed.trainer.fit(data, max_steps=6, resume=saved)
        actual = resumed.capture()
    trial.stash.put_back()
    pairs = zip(expected["weight_names"], expected["weights"], actual["weights"], strict=True)
    differing = [name for name, first, second in pairs if not same_arrays([first], [second])][:3]
    for part, name in (("optimizers", "the optimizer"), ("random", "random state"), ("others", "other variables")):
        first, second = ([v for v in tf.nest.flatten(s[part]) if isinstance(v, np.ndarray)] for s in (expected, actual))
        differing += [name] * (not same_arrays(first, second))
    if differing:
        why = resumed.trace.unsaveable_state(within_epoch=True)
        general = "Keep the step's state in variables; on a GPU, call tf.config.experimental.enable_op_determinism()."
        message = f"After a stop and resume, these differ from an uninterrupted run: {', '.join(differing)}."
        yield "resume", message, f"The reason: {why}." if why else general


def _round_trip(trial: Scratch) -> Iterator[targets.Problem]:
    model, suffix = trial.model, trial.original.options.saving.suffix
    variables = compat.variable_weights(model)
    values = list(map(compat.read, variables))
    remedy = "Hold every weight in a layer that the model lists, and leave load_weights as Keras has it."
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as on_exit:
        on_exit.callback(compat.finalize_state, model)
        on_exit.enter_context(Stash(variables))
        try:
            weights.save_weights(model, Path(folder) / f"trial{suffix}")
            for variable, value in zip(variables, values, strict=True):
                compat.write(variable, value == 0)
            with weights.without_optimizer(model):
                model.load_weights(str(Path(folder) / f"trial{suffix}"))
        except Exception as error:
            yield "weights_file", f"A weights file cannot be saved and loaded: {_brief(error)}", remedy
            return
        pairs = zip(variables, values, strict=True)
        if lost := [compat.variable_name(v) for v, value in pairs if not same_arrays([compat.read(v)], [value])]:
            yield "weights_file", f"A weights file does not bring back {', '.join(lost[:5])}.", remedy


def _why_data_is_inexact(trial: Scratch, train: Data, source: Source) -> str | None:
    def first_batches(epoch: int) -> list[int]:
        return [batches.checksum(tf.nest.flatten(batch)) for batch in read(trial.source(train, epoch), 3)]

    if has_state(source.data):
        return None
    if source.data is train and isinstance(source, sources.IteratorSource):
        return source.why_inexact()
    if isinstance(source, sources.DatasetSource) and (source.reshuffles() or source.why_inexact()):
        return source.why_inexact()
    if isinstance(source, IndexedSource) and loading.uses_threads(source.data):
        return source.why_inexact() if first_batches(0) != first_batches(1) else None
    if first_batches(0) != first_batches(0):
        return "two readings of an epoch differ. Draw its randomness from NumPy's or Python's global generator"
    return None
