"""The suite's own claims: it covers what Keras has, skips only what it says, and notices a wrong number."""

import dataclasses
import re

import numpy as np
import pytest
import tensorflow as tf

from tests import test_keras_fit
from tests.helpers import ROOT
from tests.parity import catalog, options, runs, skips, subjects
from tests.parity.differences import ALLOWANCES
from tests.parity.kinds import combinations, differences, losses
from tests.parity.records import Case, Way
from tests.parity.verdicts import faults, mismatches
from tftrain.compat import keras


def test_the_allowances_are_the_manuals_table():
    table = (ROOT / "docs" / "differences.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| *\*\*(.+?)\*\* *\|", table, re.MULTILINE)
    assert sorted(ALLOWANCES) == sorted(differences.SHOWN_BY)
    assert sorted(rows) == sorted([*ALLOWANCES, *test_keras_fit.DIFFERENCES])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in ALLOWANCES if name not in differences.SAME_HERE])
def test_each_allowance_changes_what_keras_gives(name):
    pack = next(pack for pack, _ in catalog.packs(differences.KIND) if pack.cases[0].name == name)
    allowed, tolerance = runs.with_keras(pack.build, pack.cases)
    try:
        plain, _ = runs.with_keras(pack.build, pack.cases, without=name)
    except ValueError:
        plain = {}  # Keras refuses what tftrain takes.
    assert mismatches(allowed, plain, tolerance)


def test_every_option_has_a_value():
    cases = [case for kind in catalog.KINDS for case in catalog.kept(kind)]
    unknown = [str(case) for case in cases if any(value is options.UNKNOWN for value in case.options.values())]
    assert not unknown, "Add these to options.py, or to skips.py with a reason."


def test_a_new_option_is_varied_or_named():
    class Future:
        def __init__(self, flag=False, amount=0.5, style="old"): ...

    cases = subjects.cases_of(Future)
    assert list(map(str, cases)) == ["Future()", "Future(flag=True)", "Future(amount=0.25)", "Future(style=?)"]
    with pytest.raises(LookupError, match=r"style.*Future"):
        subjects.make(Future, cases[-1].options)


@pytest.mark.parametrize("kind", catalog.KINDS, ids=lambda kind: kind.name)
def test_every_case_is_in_one_pack(kind):
    packed = [case for pack, _ in catalog.packs(kind) for case in pack.cases]
    assert packed
    assert sorted(map(id, packed)) == sorted(map(id, catalog.kept(kind)))


def test_the_combinations_reach_every_value_of_every_axis():
    drawn = [{"form": case.subject, **case.options} for case in combinations.KIND.cases]
    for axis, values in combinations.AXES.items():
        assert {each[axis] for each in drawn} == set(values), axis


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "case"),
    [
        pytest.param(*pair, id=f"{pair[0].name}-{pair[1]}")
        for skip in skips.BEYOND_KERAS
        for pair in catalog.skipped(skip)
    ],
)
def test_keras_cannot_run_what_is_skipped_for_that_reason(kind, case):
    (pack,) = kind.pack([case])
    with pytest.raises((TypeError, ValueError, tf.errors.InvalidArgumentError)):
        runs.with_keras(pack.build, pack.cases)


def test_layers_skipped_as_stateless_have_no_sign_of_state():
    signs = re.compile("seed|initializer|vocabulary|momentum")
    found = [case for _, case in catalog.skipped(skips.NO_STATE)]
    assert found
    assert not [case.name for case in found if any(map(signs.search, subjects.parameters(case.subject)))]


@pytest.mark.slow
@pytest.mark.parametrize("fault", [keras.losses.Huber(0.01), "no such loss"], ids=["wrong number", "error"])
def test_a_failing_pack_names_its_culprit(monkeypatch, fault):
    drive = runs.drive

    def spoil_huber(setup, *rest):
        spoilt = {name: fault if loss == "huber" else loss for name, loss in setup.loss.items()}
        return drive(dataclasses.replace(setup, loss=spoilt), *rest)

    monkeypatch.setattr(runs, "drive", spoil_huber)
    cases = tuple(Case(name, name, use="by name") for name in ("mae", "huber", "mse"))
    assert [line.partition("(")[0] for line in faults(losses.build, cases, Way(jit="eager"))] == ["huber"]


def test_values_that_are_missing_extra_or_not_finite_do_not_match():
    expected = {"same": [1.0], "lost": [1.0], "off": [1.0], "nan": [np.nan]}
    got = {"same": [1.0], "extra": [1.0], "off": [1.001], "nan": [np.nan]}
    assert list(mismatches(expected, got, 2e-5)) == ["extra", "lost", "nan", "off"]
