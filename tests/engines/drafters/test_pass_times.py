"""A drafter's estimate of its own cost must not turn it off for good."""

import pytest

from mercury_engines.drafters.pass_times import PassTimes


def test_passes_that_compile_or_stall_do_not_set_the_estimate():
    times = PassTimes()
    for seconds in (5.0, 0.3, 0.002):
        assert times.expected(4) == 0
        times.record(seconds, 4)
    assert (times.expected(7), times.expected(8)) == (0.002, 0)
    times.record(5.0, 4)
    assert times.expected(4) == pytest.approx(0.0022)


def test_an_estimate_that_is_not_renewed_fades():
    times = PassTimes()
    for _ in range(3):
        times.record(1.0)
    for _ in range(1000):
        times.drift()
    assert 0.1 < times.expected() < 0.2
