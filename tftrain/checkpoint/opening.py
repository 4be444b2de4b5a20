"""How a call finds its run in the folder, or begins one there."""

import uuid
from collections.abc import Callable
from pathlib import Path

from tftrain.checkpoint import state
from tftrain.checkpoint.saver import Saver
from tftrain.data.workers import Workers
from tftrain.errors import CheckpointError
from tftrain.reporting.reporter import Reporter
from tftrain.run import freezing
from tftrain.run.request import Request, Start
from tftrain.run.run import Run
from tftrain.run.settings import Change
from tftrain.storage import atomic, state_file, weights
from tftrain.storage.folder import BEST, RunFolder
from tftrain.storage.state_file import Saved

_RATE = "optimizer.learning_rate"
_WAIT_FOR_THE_EPOCHS_END = ("batch_size", "shuffle", _RATE)


def lock(folder: RunFolder, workers: Workers) -> None:
    """Make the chief the folder's one writer, and make sure that all workers see what it writes."""
    _on_chief(workers, folder.acquire)
    if workers.count == 1:
        return
    probe = folder.states / (atomic.TEMPORARY_PREFIX + workers.gather(uuid.uuid4().hex)[0])
    _on_chief(workers, lambda: atomic.write(probe, ""))
    blind = [str(index) for index, sees in enumerate(workers.gather(probe.exists())) if not sees]
    if workers.index == 0:
        probe.unlink()
    if blind:
        raise CheckpointError(
            f"The workers need one shared folder, but worker {', '.join(blind)} does not see what the chief "
            f"writes to {folder.path}. Put it on a shared file system."
        )


def find(folder: RunFolder | None, request: Request) -> Saved | None:
    """The state that the request goes on from, if any."""
    chosen, start = request.chosen_state, request.start
    if chosen is not None:
        saved = RunFolder(chosen).newest_state() if chosen.is_dir() else Saved(chosen, state_file.read(chosen))
        if saved is None:
            raise CheckpointError(f"resume={str(chosen)!r} is a folder without a state.")
        return saved
    if folder is None or not request.resume:
        return None
    if start.epoch is None:
        return folder.newest_state()
    saved = start.saved or (folder.newest_state() if start.epoch and folder.state_names() else None)
    return saved if saved and start.epoch >= saved.state["progress"]["epoch"] else None


def begin(run: Run, saver: Saver, reporter: Reporter, start: Start) -> None:
    if start.pretrained is not None:
        weights.load_weights(run.model, **start.pretrained)
    if (folder := saver.own_folder) and folder.has_files_of_a_run() and not folder.is_unsaved_start():
        _set_aside(folder, reporter, "Starting over")
    with saver.collecting():
        saver.add_index()
    run.start(start.epoch or 0)


def resume(run: Run, reporter: Reporter, saved: Saved, start: Start) -> None:
    progress = saved.state["progress"]
    freezing.apply(run.frozen, progress["epoch"] - (not progress["begun"]))
    changes, given_rate = run.settings.resume(saved.state["settings"]), run.learner.rate.read()
    new_optimizer = any(change.name.startswith("optimizer") for change in changes)
    differs = new_optimizer or saved.state["trainable"] != run.learner.trainable()
    new_stage = start.epoch is not None and progress["ended"] and differs
    state.restore(run, saved, main_weights=not start.has_weights, optimizers=not new_stage)
    if new_stage:
        run.begin_stage()
    within = f", after {progress['position']} of its batches" * bool(progress["position"])
    fresh = " A new phase begins, with a fresh optimizer." * new_stage
    reporter.say(f"Resuming at epoch {progress['epoch'] + 1}{within}, from {saved.path}.{fresh}")
    for change in changes:
        was, now = (f"{value:.6g}" if isinstance(value, float) else value for value in change[1:])
        reporter.say(f"Changed: {change.name} was {was} and is now {now}; {_apply(run, change, given_rate)}.")


def continue_history(run: Run, reporter: Reporter, saved: Saved) -> None:
    state.restore_records(run, saved.state)
    run.begin_stage()
    reporter.say(
        f"Continuing the history in {saved.path.parent.parent}. resume() was not called, so the model and "
        "the optimizer are taken as they are."
    )


def tidy(run: Run, saver: Saver, reporter: Reporter, path: Path, chosen: bool) -> None:
    """Make the folder agree with the state that the run goes on from."""
    run.learner.replicas.workers.gather(None)  # All have read the state before the chief changes the folder.
    if (folder := saver.own_folder) is None:
        return
    with saver.collecting():
        if not chosen or [path.resolve()] == [(folder.states / name).resolve() for name in folder.state_names()[-1:]]:
            folder.shelve_newer_states(path.name)
            saver.add_index()
            saver.add_history()
            saver.add_pruning()
            return
        if folder.has_files_of_a_run():
            _set_aside(folder, reporter, "Going on from an earlier state")
        if folder.path.resolve() not in path.resolve().parents:
            run.progress.forget_files(run.progress.files)  # They are another folder's.
        _recover_best(run, folder)
        saver.add_history()
        saver.add_state()


def _apply(run: Run, change: Change, given_rate: list[float | None]) -> str:
    """Returns which value applies."""
    if change.name == "seed":
        return "the saved value applies"
    if change.name == _RATE and run.options.schedule is not None:
        return "the schedule applies"
    waits = change.name in _WAIT_FOR_THE_EPOCHS_END and run.progress.begun
    if change.name == _RATE:
        (run.progress.defer_rate if waits else run.learner.rate.write)(given_rate)
    return "the saved value applies to this epoch, and the new one after it" if waits else "the new value applies"


def _recover_best(run: Run, folder: RunFolder) -> None:
    epoch = run.history.best_epoch() if run.monitor.goal else None
    names = [] if epoch is None else run.progress.files.get(epoch, [])
    if names and (folder.path / Path(names[0]).name).is_file():
        atomic.write(folder.path / (BEST + run.options.saving.suffix), folder.path / Path(names[0]).name)
    else:
        run.monitor.reset(run.monitor.goal)


def _set_aside(folder: RunFolder, reporter: Reporter, why: str) -> None:
    reporter.close(phase_ended=True)
    reporter.say(f"{why}. The earlier run's state, history and best weights are now in {folder.set_aside()}.")


def _on_chief(workers: Workers, action: Callable[[], None]) -> None:
    """If it fails, every worker raises."""
    try:
        if workers.index == 0:
            action()
    except CheckpointError as error:
        workers.gather(str(error))
        raise
    if failure := workers.gather(None)[0]:
        raise CheckpointError(f"On the chief: {failure}")
