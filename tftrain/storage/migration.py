"""A state of an earlier format, as one of the present format."""

import json
from typing import Any


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    progress, means = state["progress"], state["progress"]["means"]
    # An epoch that was under way has weighted its batches by their samples, and ends that way.
    sums = {(name, 0): total for name, total in means["sums"].items()}
    means = {**means, "sums": sums, "counts": None if means["samples"] else {}}
    next_rate = None if progress["next_rate"] is None else [progress["next_rate"]]
    changed = {"means": means, "next_rate": next_rate, "files": json.dumps(progress["files"])}
    added: dict[str, Any] = {"finished": {}, "loaders": {}, "calls": [(0, 0, 0)], "checksums": [], "bounds": {}}
    added["window"] = {"samples": 0, "sums": {}, "counts": {}, "latest": {}}
    added |= dict.fromkeys(("stream", "sample", "limits", "optimizer_origin"))
    as_released = {"careful": False, "stand_ins": False, "usual_rows": 0}
    return {
        **state,
        "progress": {**progress, **changed, **added},
        "history": {**state["history"], "steps": {}},
        "settings": {**state["settings"], "saving": {**state["settings"]["saving"], "frozen_once": False}},
        "hyperparameters": None,
        "unwritten": {},
        "optimizers": {name: {**saved, "rate": _rate(saved)} for name, saved in state["optimizers"].items()},
        "plans": {role: {**plan, **as_released} for role, plan in state["plans"].items()},
        "lookups": None,
    }


def _rate(optimizer: dict[str, Any]) -> dict[str, Any]:
    rate = optimizer["rate"]
    if optimizer["class"] == "MultiOptimizer":  # What was saved is a variable that it does not use.
        return {"rates": [], "scalings": [], "scheduled": 0.0}
    scaling = {"scale": rate["scale"], "written": rate["written"]}
    return {"rates": [rate["rate"]], "scalings": [scaling], "scheduled": rate["scheduled"]}
