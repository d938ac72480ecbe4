import csv
import io

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.results.report import aggregates
from jaxrl.results.report.statistics import t_interval
from jaxrl.results.report.tables import Figure, as_latex, joined_csv

RETURNS = {"a": [[10, 30], [-4, -2]], "b": [[20, 50], [-4, 0]]}
SCORES = aggregates.normalised({k: list(map(np.float64, x)) for k, x in RETURNS.items()})


def test_each_aggregate_equals_a_case_worked_by_hand():
    assert np.array(SCORES["a"]).tolist() == [[0, 0.5], [0, 0.5]]
    assert np.array(SCORES["b"]).tolist() == [[0.25, 1], [0, 1]]
    assert aggregates.interquartile_mean(SCORES["b"]) == (0.25 + 1) / 2
    assert aggregates.profile(SCORES["b"], np.array([0, 0.25, 0.9, 1])).tolist() == [
        0.75,
        0.5,
        0.5,
        0,
    ]
    # On the first env a wins 1 of 4 pairs. On the second it wins 1 and ties 1.
    assert aggregates.improvement(SCORES["a"], SCORES["b"]) == (1 / 4 + 1.5 / 4) / 2


def test_an_env_with_more_seeds_counts_no_more():
    scores = [np.zeros(6), np.ones(2)]
    assert aggregates.interquartile_mean(scores) == aggregates.profile(scores)[50] == 0.5


@given(st.lists(st.lists(st.floats(0, 1), min_size=5, max_size=5), min_size=1, max_size=4))
def test_the_interquartile_mean_is_scipys(scores):
    wanted = scipy.stats.trim_mean(scores, 0.25, axis=None)
    assert aggregates.interquartile_mean(list(np.array(scores))) == pytest.approx(wanted)


def test_the_bootstrap_redraws_seeds_within_each_env():
    assert (
        aggregates.estimate(aggregates.interquartile_mean, [np.zeros(4), np.ones(4)]) == (0.5,) * 3
    )
    assert aggregates.estimate(aggregates.interquartile_mean, [np.float64([0, 1])]) == (0.5, 0, 1)


def test_a_t_interval():
    assert t_interval([1, 3]) == pytest.approx([2 - 12.706, 2 + 12.706], abs=1e-3)
    assert t_interval([1]) is None


def test_csv_has_plain_numbers_and_both_formats_keep_text_as_text():
    table = [
        ["setting", "steps", "return"],
        ["=1+1 & 5%_\\", Figure.extent([1200]), Figure.of(-2e-5, [-3, 1])],
    ]
    rows = list(csv.reader(io.StringIO(joined_csv({"Results": table}).decode())))
    assert rows[0] == ["setting", "steps", "return", "return_low", "return_high"]
    assert rows[1] == ["'=1+1 & 5%_\\", "1200", "-2e-05", "-3", "1"]
    latex = as_latex({"Results": table}, {"Results": "95% of #1"}).decode()
    assert r"=1+1 \& 5\%\_\textbackslash{} & $1{,}200$ & $-2\times10^{-5}\ [-3, 1]$ \\" in latex
    assert r"\caption{95\% of \#1}" in latex
