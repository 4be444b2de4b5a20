"""A phase: the stretch from `on_train_begin` to `on_train_end`, which may span several calls."""

import math

from tftrain.loop.open_run import OpenRun, Status
from tftrain.reporting import viewer
from tftrain.storage import weights
from tftrain.storage.folder import LAST


def begin(run: OpenRun, steps: int | None) -> None:
    """Within a phase, it only brings the callbacks up to date: the caller may have passed others."""
    if run.status is not Status.IN_PHASE:
        weights.warn_of_untracked(run.model)
        run.learner.warn_of_bypassed_methods()
        run.final_weights.put_back_trained()
        run.dispatcher.check_again()
    run.follow_model()
    run.learner.lend_optimizer()
    vars(run.model).update(history=run.history, stop_training=run.progress.stopped)
    run.monitor.settle_modes(run.callbacks.monitoring())
    for callback in run.callbacks.all:
        if isinstance(callback, viewer.BatchViewer):
            viewer.attach(callback, run.options.run_dir, run.reporter.events)
    params = {"epochs": run.request.epochs, "steps": steps, "verbose": int(run.options.verbose != 0)}
    with run.reporter.timings("callbacks"):
        run.callbacks.begin(params, run.progress.epoch, keep_states=run.progress.step > 0)
    run.enter_phase()


def end(run: OpenRun) -> None:
    """The state keeps the weights as trained, beside the averaged or best ones that the model ends with."""
    if run.status is not Status.IN_PHASE:
        return
    if run.progress.position:
        with run.saver.collecting(), run.averaged_weights():
            run.saver.add_weights([LAST])
    callbacks_may = run.callbacks.restores_best() or run.callbacks.listens("on_train_end")
    with run.changing(then=Status.OPEN), run.final_weights.replacing(callbacks_may):
        run.callbacks.end()
        run.emit("on_train_end", run.last_logs())
        run.progress.end_phase()
    run.learner.take_back_optimizer()
    if run.saver.has_unsaved_steps() or run.final_weights.trained_and_final:
        run.save_state()
    run.callbacks.raise_failure()


def close(run: OpenRun) -> None:
    """End a phase from outside a call."""
    if run.status is Status.IN_PHASE:
        with run.flushing():
            run.lock_again()
            end(run)


def find_nothing_to_do(run: OpenRun) -> None:
    progress, request, wording = run.progress, run.request, run.request.wording
    if not progress.ended and not progress.begun and (progress.stopped or progress.epoch == request.epochs):
        begin(run, None)  # Only its end is missing.
    if progress.stopped:
        run.model.stop_training = True
        why = f"stopped early after epoch {progress.epoch}. To go on regardless, {wording.undo_stop}"
    else:
        limit = wording.epochs if progress.epoch >= (request.epochs or math.inf) else "max_steps"
        why = f"has done {progress.epoch} epochs and {progress.step} steps. To extend it, raise {limit}"
    run.reporter.say(f"Nothing to train: this run {why}; to start over, {wording.start_over}.")
