"""Who has the last word when a run goes on: the saved state, or the script that has been run again.

A call that had begun starts from the state. For one that had not, what the script has changed on its way applies.
"""

import contextlib
from collections.abc import Callable

from tftrain import compat
from tftrain.checkpoint import lineage, state
from tftrain.errors import CheckpointError, warn
from tftrain.reporting.reporter import Reporter
from tftrain.run import freezing
from tftrain.run.final_weights import same_arrays
from tftrain.run.hyperparameters import RATE
from tftrain.run.request import Request, Start
from tftrain.run.run import Run
from tftrain.run.settings import Change
from tftrain.storage import weights
from tftrain.storage.state_file import Saved
from tftrain.support.notes import notes

Rates = list[float | None]
_RATE = "optimizer.learning_rate"
_ORDER = "batch_size", "shuffle"


def note_left(run: Run) -> None:
    """So that another trainer can tell that these objects hold the run, with the script's changes on top."""
    learner = run.learner
    optimizers, variables = [u.given for u in learner.updaters.values()], run.hyperparameters.variables.values()
    for owner in (*learner.models.values(), *learner.variables.values(), *optimizers, *variables):
        notes(owner).left_at[str(run.options.run_dir)] = run.progress.step, run.progress.epoch
    notes(run.model).last_weight = weights.last_weight(run.model)


def note_restored(run: Run, saved: Saved) -> None:
    """The model has been given weights of this run, to go on from."""
    progress = saved.state["progress"]
    notes(run.model).left_at[str(run.options.run_dir)] = progress["step"], progress["epoch"]


def pass_through(run: Run, saved: Saved, request: Request) -> None:
    """For a call that later ones have followed. The script may look at the model, but the next call loads anew."""
    state.restore_records(run, saved.state)
    last = min(request.epochs or 0, request.reached(run.progress)[0]) - 1
    final = lineage.final_epoch(run.progress, run.history.epoch, request.number)
    names = run.progress.files.get(last if final is None else final)
    with contextlib.suppress(CheckpointError):  # The script may add weights on its way, and a file may have gone.
        state.restore_weights(run.model, saved)
        if names:
            weights.load_weights(run.model, run.options.run_dir / names[0])


def resume(run: Run, reporter: Reporter, saved: Saved, request: Request) -> None:
    learner, start, progress = run.learner, request.start, state.progress_of(saved.state)
    is_done = start.epoch is None and request.is_done(progress)
    begun = is_done or request.chosen_state is not None or request.had_begun(progress)

    def keeps(owner: object) -> bool:
        """Whether it holds the run's values already, with the script's changes on top."""
        has_run = notes(owner, keep=False).left_at.get(str(run.options.run_dir)) == (progress.step, progress.epoch)
        return (has_run or (owner is run.model and start.has_weights)) and progress.ended and not begun

    freezing.apply(run.frozen, progress.epoch - request.call.shift - (not progress.begun))
    changes, given_rate = run.settings.resume(saved.state["settings"]), learner.rate.read()
    if request.number is not None and not begun and not keeps(run.model):
        _tell_of_another_model(run, saved, changes)
    new_stage, fresh = _stage(run, saved, start, changes)
    fresh |= start.epoch is None and keeps(run.model) and not state.has_same_optimizers(run, saved.state)
    kept = [w for model in learner.models.values() if keeps(model) for w in compat.stable_weights(model)]
    kept += [*filter(keeps, learner.variables.values()), *_weights_of_the_caller(run, saved, start, begun)]
    state.restore(run, saved, kept, optimizers=not fresh)
    if not kept:
        notes(run.model).last_weight = weights.last_weight(run.model)
    elif notes(run.model).last_weight is None:  # The script has loaded the weights that it wants to go on from.
        run.final_weights.reset()
    if new_stage:
        run.begin_stage()
    within = f", after {progress.position} of its batches" * bool(progress.position)
    where = request.chosen_state or f"{run.options.run_dir}/state/{saved.path.name}"
    stage = f" A new phase begins, with {'a fresh' if fresh else 'the same'} optimizer." * (fresh or new_stage)
    as_it_is = " The model comes from that run, and is taken as it is now." * (keeps(run.model) and start.epoch is None)
    reporter.say(f"Resuming at epoch {progress.epoch - request.call.shift + 1}{within}, from {where}.{stage}{as_it_is}")

    run.hyperparameters.reset(known=False)
    if (hyper := saved.state["hyperparameters"]) is not None:
        values = {key: value for key, value in hyper["now"].items() if not (fresh and key[0] == "optimizer")}
        tells = not (is_done or request.chosen_state or (begun and progress.finished))
        run.hyperparameters.set_state({**hyper, "now": values}, begun, progress.ended, keeps, tells)
        if not begun and run.hyperparameters.is_left_behind(RATE, given_rate, progress.ended):
            changes = [change for change in changes if change.name != _RATE]
        else:
            changes = _settle_rate(run, changes, given_rate, hyper["given"][RATE], begun, keeps)
        is_edited = given_rate not in (hyper["given"][RATE], learner.rate.read()) and run.options.schedule is None
        if is_edited and begun and not (is_done or request.one_epoch or request.chosen_state):
            _tell_of_ignored_rate(changes, given_rate)
    if not progress.ended and not is_done and saved.state["trainable"] != learner.trainable():
        warn("Other weights are trainable than in the run's last epoch. They train as the script has them now.")
    for change in changes:
        was, now = (f"{value:.6g}" if isinstance(value, float) else value for value in change[1:])
        verdict = "nothing is trained with it" if is_done else _apply(run, change, given_rate)
        reporter.say(f"Changed: {change.name} was {was} and is now {now}; {verdict}.")


def _tell_of_another_model(run: Run, saved: Saved, changes: list[Change]) -> None:
    """More epochs extend a finished call. With other settings too, the script more likely means a new one."""
    differing = [change.name for change in changes if not change.name.startswith("versions")]
    differing += ["what is trainable"] * (saved.state["trainable"] != run.learner.trainable())
    if differing:
        warn(
            f"This call extends the finished run in {run.options.run_dir}, whose weights replace the model's, though "
            f"it differs in {differing[0]}. Another model, fold or setting needs a folder of its own."
        )


def _settle_rate(
    run: Run, changes: list[Change], given: Rates, given_before: Rates, begun: bool, keeps: Callable[[object], bool]
) -> list[Change]:
    """A rate that the script has set on its way is no change of a setting. Returns the changes that are."""
    changes = [change for change in changes if change.name != _RATE or given != given_before]
    is_set = given != given_before and run.options.schedule is None and all(c.name != _RATE for c in changes)
    if "" in run.learner.updaters and (keeps(run.learner.updaters[""].given) or (is_set and not begun)):
        run.learner.rate.write(given)
        run.hyperparameters.note_rate(given)
    return changes


def _tell_of_ignored_rate(changes: list[Change], given: Rates) -> None:
    if given and all(change.name != _RATE for change in changes):
        warn(
            f"The script has set the rate to {given[0]}, but this call had begun with another, so the saved rate "
            "applies. To change it, make the optimizer with the new rate, or set it from a callback."
        )


def _stage(run: Run, saved: Saved, start: Start, changes: list[Change]) -> tuple[bool, bool]:
    """Whether a new stage begins, and whether its optimizer is a fresh one."""
    progress, changed = saved.state["progress"], {c.name for c in changes if c.name.startswith("optimizer")}
    shared = start.optimizer_origin is not None and start.optimizer_origin == progress["optimizer_origin"]
    shared &= changed <= {_RATE}
    differs = (bool(changed) and not shared) or saved.state["trainable"] != run.learner.trainable()
    begins = start.epoch is not None and progress["ended"] and differs
    return begins, begins and not shared


def _weights_of_the_caller(run: Run, saved: Saved, start: Start, begun: bool) -> list[object]:
    """One that has restored the main model's itself may have changed them since."""
    if begun or not start.has_weights:
        return []
    own = compat.variable_weights(run.model)
    is_changed = not same_arrays(list(map(compat.snapshot, own)), saved.state["weights"][: len(own)])
    if is_changed and not saved.state["progress"]["ended"] and not saved.state["final_weights"]:
        warn(
            "The weights were changed after resume(), and the run goes on from those. If that step belongs between "
            "two phases, leave it out once the later phase has begun."
        )
    return own


def _apply(run: Run, change: Change, given_rate: Rates) -> str:
    """Returns which value applies."""
    if change.name == "seed":
        return "the saved value applies"
    if change.name == _RATE and run.options.schedule is not None:
        return "the schedule applies"
    waits = run.progress.begun if change.name == _RATE else change.name in _ORDER and run.progress.position > 0
    if change.name == _RATE:
        (run.progress.defer_rate if waits else run.learner.rate.write)(given_rate)
        run.hyperparameters.note_rate(given_rate)
    return "the saved value applies to this epoch, and the new one after it" if waits else "the new value applies"
