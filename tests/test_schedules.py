"""The schedules as plain functions."""

import math

import pytest
from pytest import approx

from tftrain import schedules

pytestmark = pytest.mark.once


def test_schedule_values():
    decay = schedules.exponential(0.01, 0.98) * schedules.piecewise({0: 1, 31: 0.4})
    assert [decay(30), decay(31)] == approx([0.01 * 0.98**30, 0.01 * 0.98**31 / 2.5])
    assert [schedules.exponential(0.001, 0.9, every=10)(e) for e in (9, 10, 20)] == approx([0.001, 0.0009, 0.00081])
    assert [schedules.cosine(1, 10, 0.2)(e) for e in (0, 5, 10, 99)] == approx([1, 0.6, 0.2, 0.2])
    assert [(2 * schedules.warmup(4, start=0))(e) for e in (0, 1, 4, 9)] == approx([0, 0.5, 2, 2])
    assert [schedules.one_cycle(1, 10)(e) for e in (0, 1.5, 3, 10)] == approx([0.04, 0.52, 1, 1e-4])
    assert (schedules.per_step(lambda epoch: epoch) * schedules.constant(3)).every_step


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.piecewise({5: 1}),
        lambda: schedules.cosine(0.1, 0),
        lambda: schedules.exponential(-1, 0.9),
        lambda: schedules.one_cycle(0.1, 10, peak=1),
        lambda: schedules.warmup(math.nan),
    ],
)
def test_a_bad_schedule_is_refused(make):
    with pytest.raises(ValueError, match="got"):
        make()
