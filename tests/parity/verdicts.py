"""Compares two runs of a pack, and finds the cases at fault."""

import traceback

import numpy as np

from tests.parity import runs
from tests.parity.records import tag


def mismatches(expected, got, tolerance):
    """What is wrong with each value that differs, or that only one side has."""
    found = {name: f"{name} is missing" for name in expected.keys() - got.keys()}
    found |= {name: f"{name} is not in Keras's logs" for name in got.keys() - expected.keys()}
    for name in expected.keys() & got.keys():
        if not close(expected[name], got[name], tolerance):
            found[name] = f"{name} is {brief(got[name])}, not {brief(expected[name])}"
    return dict(sorted(found.items()))


def close(expected, got, tolerance):
    """NaN equals nothing, because two runs that both blow up prove nothing."""
    expected, got = np.asarray(expected), np.asarray(got)
    if expected.dtype.kind != "f" or expected.shape != got.shape:
        return np.array_equal(expected, got)
    return np.isfinite(expected).all() and np.allclose(got, expected, rtol=tolerance, atol=tolerance)


def brief(values):
    return np.array2string(np.ravel(values), precision=6, threshold=4, edgeitems=2)


def faults(build, cases, way):
    """A line for each case at fault. A pack that fails without saying which case it was is split."""
    side = "Model.fit"
    try:
        expected, tolerance = runs.with_keras(build, cases)
        side = "tftrain"
        found = mismatches(expected, runs.with_tftrain(build, cases, way), tolerance)
    except Exception as error:
        found = {"": f"{side} raised {describe(error)}"}
    if not found:
        return []
    own = {case: [text for name, text in found.items() if tag(index) in name] for index, case in enumerate(cases)}
    lines = [line([case], texts) for case, texts in own.items() if texts]
    if not lines and len(cases) > 1:
        middle = len(cases) // 2
        lines = faults(build, cases[:middle], way) + faults(build, cases[middle:], way)
    return lines or [line(cases, list(found.values()))]


def line(cases, texts):
    return f"{' with '.join(map(str, cases))}: {'; '.join(texts[:4])}"


def describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {place.filename}:{place.lineno}: {' '.join(str(error).split())[:400]}"
