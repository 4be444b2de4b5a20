"""How a call finds its run in the folder, or begins one there."""

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path

from tftrain.checkpoint import state
from tftrain.checkpoint.saver import Saver
from tftrain.data.workers import Workers
from tftrain.errors import CheckpointError
from tftrain.history import CsvFiles
from tftrain.reporting.reporter import Reporter
from tftrain.run.request import Request
from tftrain.run.run import Run
from tftrain.storage import atomic, state_file, weights
from tftrain.storage.folder import BEST, RunFolder
from tftrain.storage.state_file import Saved
from tftrain.storage.store import folder_at
from tftrain.support import urls


def lock(folder: RunFolder, workers: Workers) -> None:
    """Make the chief the folder's one writer, and make sure that all workers see what it writes."""
    _on_chief(workers, folder.open)
    if workers.count == 1 or not folder.is_shared:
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
        if chosen.endswith(state_file.SUFFIX) if isinstance(chosen, urls.Url) else not chosen.is_dir():
            with urls.local(chosen) as path:
                return Saved(path, state_file.read(path))
        if (saved := folder_at(chosen).newest_state()) is None:
            raise CheckpointError(f"resume={str(chosen)!r} is a folder without a state.")
        return saved
    if folder is None or not request.resume:
        return None
    if start.epoch is None:
        return folder.newest_state()
    saved = start.saved or (folder.newest_state() if start.epoch and folder.state_names() else None)
    return saved if saved and start.epoch >= saved.state["progress"]["epoch"] else None


def begin(run: Run, saver: Saver, reporter: Reporter, request: Request) -> None:
    start = request.start
    if start.pretrained is not None:
        weights.load_weights(run.model, **start.pretrained)
    if (folder := saver.own_folder) and folder.has_files_of_a_run() and not folder.is_unsaved_start():
        _set_aside(folder, reporter, "Starting over")
    with saver.collecting():
        saver.add_index()
    run.start(start.epoch or request.initial_epoch)


def continue_history(run: Run, reporter: Reporter, saved: Saved) -> None:
    state.restore_records(run, saved.state)
    run.begin_stage()
    run.hyperparameters.reset()
    reporter.say(
        f"Continuing the history in {run.options.run_dir}. resume() was not called, so the model and "
        "the optimizer are taken as they are."
    )


def tidy(run: Run, saver: Saver, reporter: Reporter, saved: Saved, chosen: bool) -> None:
    """Make the folder agree with the state that the run goes on from."""
    run.learner.replicas.workers.gather(None)  # All have read the state before the chief changes the folder.
    folder, path = saver.own_folder, saved.path
    if folder is None:
        return
    with saver.collecting():
        if not chosen or [path.resolve()] == [(folder.states / name).resolve() for name in folder.state_names()[-1:]]:
            folder.shelve_newer_states(path.name)
            saver.add_index()
            saver.add_history()
            saver.add_unwritten(state.unwritten_weights(saved.state))
            saver.add_pruning()
            return
        if folder.has_files_of_a_run():
            _set_aside(folder, reporter, "Going on from an earlier state")
        if folder.path.resolve() not in path.resolve().parents:
            run.progress.forget_files(run.progress.files)  # They are another folder's.
        _recover_best(run, folder)
        saver.add_history()
        saver.add_state()


def complete(folder: RunFolder, saved: Saved) -> None:
    """Put in place what the run could not write at its end, for a script that makes no further call."""
    texts = CsvFiles(state.history_of(saved.state)).texts()
    files = {name: text.encode() for name, text in texts.items()} | state.unwritten_weights(saved.state)
    paths = {folder.path / name: content for name, content in files.items()}
    if stale := {path: new for path, new in paths.items() if not path.is_file() or path.read_bytes() != new}:
        with contextlib.suppress(CheckpointError), contextlib.ExitStack() as held:  # Another process may be at work.
            folder.open()
            held.callback(folder.release)
            for path, content in stale.items():
                with atomic.side_file(path):
                    folder.put(path, content)


def _recover_best(run: Run, folder: RunFolder) -> None:
    epoch = run.history.best_epoch() if run.monitor.goal else None
    names = [] if epoch is None else run.progress.files.get(epoch, [])
    if names and (folder.path / Path(names[0]).name).is_file():
        folder.put(folder.path / (BEST + run.options.saving.suffix), (folder.path / Path(names[0]).name).read_bytes())
    else:
        run.monitor.reset(run.monitor.goal)


def _set_aside(folder: RunFolder, reporter: Reporter, why: str) -> None:
    reporter.close(phase_ended=True)
    reporter.say(
        f"{why}. The earlier run's state, history and best weights are now in {folder.describe(folder.set_aside())}."
    )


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
