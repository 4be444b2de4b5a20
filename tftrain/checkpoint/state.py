"""A run as one tree of values, and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tftrain import compat
from tftrain.engine.plan import Plan
from tftrain.errors import CheckpointError, warn
from tftrain.history import History
from tftrain.run.progress import Progress
from tftrain.run.run import Run
from tftrain.storage import lookups

State = dict[str, Any]


def capture(run: Run, read: Callable[[Any], np.ndarray] = compat.read) -> State:
    setup = run.setup
    weights = setup.weights()
    places = {id(weight): place for place, weight in enumerate(weights)}
    trained, final = run.replaced or (list(map(read, weights)), None)
    optimizers = {
        name: {
            "class": type(updater.optimizer).__name__,
            "groups": [[places[id(variable)] for variable in group] for _, group in updater.groups],
            "values": list(map(read, updater.variables())),
            "trained": [places[id(variable)] for variable in updater.trained],
            "accumulators": list(map(read, updater.accumulator.variables())),
            "rate": updater.rate.get_state(),
        }
        for name, updater in setup.updaters.items()
    }
    return {
        "progress": dataclasses.asdict(run.progress),
        "history": {
            "epoch": run.history.epoch,
            "history": run.history.history,
            "validations": run.history.validations,
        },
        "settings": run.settings,
        "verbose": run.options.verbose != 0,
        "weight_names": list(map(compat.variable_name, weights)),
        "weights": trained,
        "final_weights": final,
        "main_weights": sum(not compat.is_table(weight) for weight in compat.stable_weights(setup.model)),
        "lookups": list(map(compat.get_lookup, compat.lookup_layers(setup.model))),
        "trainable": run.trainable,
        "random": list(map(read, setup.random_states())),
        "optimizers": optimizers,
        "plans": {role: dataclasses.asdict(runner.plan) for role, runner in run.runners.items()},
        "metrics": list(map(read, setup.metric_variables())) if run.progress.position else [],
        "others": list(map(read, _other_variables(run))),
        "callbacks": run.hooks.get_states(),
        **{name: part for name, part in run.pending.items() if name in ("metrics", "others", "callbacks")},
    }


def restore_weights(model: Any, state: State, path: Path) -> None:
    """Of the main model alone, as it stood when the state was saved."""
    weights = [weight for weight in compat.stable_weights(model) if not compat.is_table(weight)]
    values = (state["final_weights"] or state["weights"])[: state["main_weights"]]
    _check_fit(path, "The model", weights, values)
    lookups.restore(model, state["lookups"], path)
    _assign(weights, values)
    compat.finalize_state(model)


def restore(run: Run, state: State, path: Path, main_weights: bool = True, optimizers: bool = True) -> None:
    """Checks that everything fits before it changes anything."""
    setup = run.setup
    weights = setup.weights()
    _check_fit(path, "The model", weights, state["weights"])
    if optimizers:
        _fit_optimizers(run, state, path)
    skipped = 0 if main_weights else state["main_weights"]
    lookups.restore(setup.model, state["lookups"] if main_weights else None, path)
    _assign(weights[skipped:], (state["final_weights"] or state["weights"])[skipped:])
    for model in setup.models.values():
        compat.finalize_state(model)
    if not _assign_if_fit(setup.random_states(), state["random"]):
        warn("The model's random layers differ from the saved run's, so they start afresh.")
    for name, saved in state["optimizers"].items() if optimizers else ():
        updater = setup.updaters[name]
        _assign(updater.variables(), saved["values"])
        updater.accumulator.build(updater.weights(), len(saved["accumulators"]) // (1 + len(updater.weights())))
        _assign_if_fit(updater.accumulator.variables(), saved["accumulators"])
        updater.trained = [weights[place] for place in saved["trained"]]
        updater.rate.set_state(saved["rate"])
    for role, plan in state["plans"].items():
        run.runners[role].keep_plan(Plan(**plan))
    restore_records(run, state)
    run.replaced = state["final_weights"] and (_own(state["weights"]), _own(state["final_weights"]))
    run.pending.update(metrics=_own(state["metrics"]), others=_own(state["others"]), catch_up={"train", "val"})


def restore_records(run: Run, state: State) -> None:
    """What the run has logged and written, without anything that it learned."""
    run.progress, run.trainable, run.history = (
        Progress.from_state(state["progress"]),
        state["trainable"],
        History(),
    )
    vars(run.history).update(state["history"], monitor=run.progress.monitor)
    run.pending, run.hooks.begun = {"callbacks": _own(state["callbacks"])}, []


def restore_traced(run: Run) -> None:
    """The variables that exist only once the step is traced."""
    metrics, others = run.pending.pop("metrics", None), run.pending.pop("others", None)
    variables = run.setup.metric_variables()
    if metrics and not _assign_if_fit(variables, metrics[: len(variables)]):
        warn("The metrics differ from the saved run's, so this epoch's cover only its remaining batches.")
    if others and not _assign_if_fit(_other_variables(run), others):
        warn("The step changes other variables than in the saved run, so those start afresh.")


def _other_variables(run: Run) -> list[Any]:
    """What the step changes beyond what we know of: a model's own optimizers, a loss's counter."""
    setup, forward = run.setup, run.runners["train"].forward
    known = [*setup.weights(), *setup.random_states(), *setup.metric_variables()]
    known += [variable for updater in setup.updaters.values() for variable in updater.variables()]
    identities = {id(replica_copy) for variable in known for replica_copy in compat.copies(variable)}
    unlisted = [compat.copies(v)[0] for updater in setup.updaters.values() for v in updater.unlisted_variables()]
    return [
        variable for variable in ([*forward.written, *unlisted] if forward else ()) if id(variable) not in identities
    ]


def _fit_optimizers(run: Run, state: State, path: Path) -> None:
    weights, updaters = run.setup.weights(), run.setup.updaters
    kinds = {name: type(updater.optimizer).__name__ for name, updater in updaters.items()}
    saved_kinds = {name: saved["class"] for name, saved in state["optimizers"].items()}
    if kinds != saved_kinds:
        ours, theirs = (
            ", ".join(f"{n} {k}".strip() for n, k in side.items()) or "none" for side in (kinds, saved_kinds)
        )
        raise _misfit(path, "The optimizer", f"it is {ours}, and the saved one is {theirs}")
    for name, saved in state["optimizers"].items():
        for group in saved["groups"]:
            run.setup.build_optimizer(updaters[name], [weights[place] for place in group])
        _check_fit(path, "The optimizer", updaters[name].variables(), saved["values"])


def _first_difference(variables: Sequence[Any], values: Sequence[np.ndarray]) -> str | None:
    for variable, value in zip(variables, values, strict=False):
        ours = tuple(variable.shape), compat.tf_variable(variable).dtype.name
        if ours != (value.shape, value.dtype.name):
            name = compat.variable_name(variable)
            return f"{name} is {ours[1]} of shape {ours[0]}, and the saved one {value.dtype} of shape {value.shape}"
    if len(variables) != len(values):
        return f"it has {len(variables)} variables, and the saved one has {len(values)}"
    return None


def _check_fit(path: Path, what: str, variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
    if difference := _first_difference(variables, values):
        raise _misfit(path, what, difference)


def _misfit(path: Path, what: str, difference: str) -> CheckpointError:
    return CheckpointError(
        f"{what} does not fit the state {path}: {difference}. Nothing was changed. Build it as it was, use "
        "another folder, or start over (resume=False)."
    )


def _assign(variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        compat.write(variable, value)


def _assign_if_fit(variables: Sequence[Any], values: Sequence[np.ndarray]) -> bool:
    fits = _first_difference(variables, values) is None
    if fits:
        _assign(variables, values)
    return fits


def _own(tree: Any) -> Any:
    """A copy that does not keep the whole file in memory."""
    if isinstance(tree, dict):
        return {key: _own(value) for key, value in tree.items()}
    if isinstance(tree, (list, tuple)):
        return type(tree)(map(_own, tree))
    return tree.copy() if isinstance(tree, np.ndarray) else tree
