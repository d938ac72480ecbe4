"""The figures that the progress line and the tables show."""

import pytest

from jaxrl.display import Pace, Work, rounded
from jaxrl.results.report.tables import Figure


def test_the_time_left_forgets_a_fast_warm_up():
    pace = Pace(Work(0.0, 0, 0.0))
    assert pace.at(Work(10.0, 10_000, 0.1)) == pytest.approx((1000, 90))
    for second in range(20, 110, 10):  # from here on, 50 of the 100,000 steps a second
        steps = 10_000 + 50 * (second - 10)
        found = pace.at(Work(second, steps, steps / 100_000))
    assert found == pytest.approx((50, (100_000 - 14_500) / 50))


def test_a_resumed_run_counts_only_its_own_work():
    assert Pace(Work(500.0, 800, 0.8)).at(Work(502.0, 900, 0.9)) == pytest.approx((50, 2))


def test_long_episodes_keep_their_estimate_between_two_ends():
    pace = Pace(Work(0.0, 0, 0.0))
    assert pace.at(Work(50.0, 500, 0.0)) == (10, None)
    for second in range(200, 400, 50):  # the first of ten episodes ended after 200 seconds
        assert pace.at(Work(second, 10 * second, 0.1)) == pytest.approx((10, 9 * second))


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (-71.9412, "-71.94"),
        (999.96, "1000"),
        (9999.7, "10000"),
        (-10137.2, "-10137"),
        (3.21456e12, "3.215e+12"),
        (2e-5, "2e-05"),
        (float("inf"), "inf"),
    ],
)
def test_a_large_return_is_written_out(value, text):
    assert rounded(value) == text
    assert Figure.of(value, [value, value]) == f"{text} [{text}, {text}]"
