"""A program that was written against the released names, and a run that it stored, keep working."""

import functools
import inspect
from pathlib import Path

import pytest

import tftrain
from tests.fixtures import format_1
from tftrain.storage import migration, state_file

pytestmark = pytest.mark.once
RELEASED = (Path(__file__).parent / "fixtures/released_signatures.txt").read_text().splitlines()


def parameters(function):
    return {name: parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"}


@pytest.mark.parametrize("line", RELEASED, ids=lambda line: line.partition("(")[0])
def test_a_released_call_still_binds_the_same_way(line):
    name, _, arguments = line.partition("(")
    present = functools.reduce(getattr, name.split("."), tftrain)
    if not arguments:
        assert isinstance(present, (type, property))
        return
    then, now = parameters(eval(f"lambda {arguments[:-1]}: None", {"Saving": tftrain.Saving})), parameters(present)
    positional = [name for name, parameter in then.items() if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional
    for name, parameter in then.items():
        assert now[name].kind is parameter.kind
        assert parameter.default in (parameter.empty, now[name].default)
    assert all(now[name].default is not inspect.Parameter.empty for name in now.keys() - then.keys())


FORMAT_1 = {
    "state": "progress history settings verbose weight_names weights final_weights main_weights trainable random "
    "optimizers plans metrics others callbacks events",
    "progress": "seeds epoch step stopped ended monitor best files passes validated_step bad_in_a_row begun position "
    "order checksum means rate next_rate skipped",
    "means": "samples sums latest",
    "history": "epoch history validations",
    "optimizer": "class groups values trained accumulators rate",
    "rate": "rate scale written scheduled",
    "plan": "decided_for mode reason shapes xla_forms",
}
FORMAT_2 = {
    **FORMAT_1,
    "state": FORMAT_1["state"] + " lookups hyperparameters unwritten",
    "progress": FORMAT_1["progress"] + " stream sample loaders limits finished optimizer_origin calls window"
    " checksums bounds",
    "history": FORMAT_1["history"] + " steps",
    "means": FORMAT_1["means"] + " counts",
    "rate": "rates scalings scheduled",
    "plan": FORMAT_1["plan"] + " careful stand_ins usual_rows",
}


def assert_keys(state, expected):
    optimizer, progress = state["optimizers"][""], state["progress"]
    parts = {"state": state, "progress": progress, "means": progress["means"], "history": state["history"]}
    parts |= {"optimizer": optimizer, "rate": optimizer["rate"], "plan": state["plans"]["train"]}
    assert {name: set(part) for name, part in parts.items()} == {name: set(k.split()) for name, k in expected.items()}


def test_the_keys_of_format_1_and_of_its_migration(monkeypatch):
    path = max(format_1.FOLDER.glob("state/*.state"))
    assert_keys(state_file.read(path), FORMAT_2)
    monkeypatch.setattr(migration, "from_format_1", lambda state: state)
    assert_keys(state_file.read(path), FORMAT_1)


def test_the_keys_that_are_written():
    format_1.train("run", max_steps=1)
    assert_keys(state_file.read(max(Path("run").glob("state/*.state"))), FORMAT_2)
