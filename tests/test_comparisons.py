"""Comparisons against scipy and statsmodels, and their error rates in simulated studies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from mouse_feats.core.errors import DataError
from mouse_feats.review.groups import compare_groups

pytestmark = pytest.mark.filterwarnings("error")


def caged(sizes, **of_cage):
    """A row for each animal of cages of these `sizes`, with the facts `of_cage`."""
    cages = pd.DataFrame(of_cage).rename_axis("cage").reset_index()
    mice = cages.loc[cages.index.repeat(sizes)].reset_index(drop=True)
    return mice.assign(animal_id=mice.index + 100)


def twice(mice):
    days = [mice.assign(day=day) for day in (0, 1)]
    return pd.concat(days, ignore_index=True)


HALVES = [0] * 4 + [1] * 4
EVEN, UNEVEN = caged(3, ko=HALVES), caged([1, 2, 5, 4, 5, 3, 2, 2], ko=HALVES)
CROSSED = caged([2, 3, 4] * 4, ko=[0] * 6 + [1] * 6, sex=[0, 1] * 6)
DESIGNS = {  # animals, factors, and the standard deviation of the cages
    "four cages of three": (EVEN, ["ko"], 1),
    "no cage effect": (EVEN, ["ko"], 0),
    "uneven cages": (UNEVEN, ["ko"], 1),
    "uneven, no cage effect": (UNEVEN, ["ko"], 0),
    "some mixed cages": (EVEN.assign(ko=[0] * 9 + [0, 0, 1, 0, 1, 1] + [1] * 9), ["ko"], 1),
    "two factors": (CROSSED, ["ko", "sex"], 1),
    "two days": (twice(EVEN), ["ko", "day"], 1),
    "two days, some missed": (twice(UNEVEN).drop(index=[3, 4, 24, 30, 41]), ["ko", "day"], 1),
}


def simulate(mice, cage_sd, studies, seed):
    """A measure for each study: noise, and the levels of cages, animals and each cage's days."""
    rng, values = np.random.default_rng(seed), 0
    spreads = {("cage",): cage_sd, ("animal_id",): 1}
    spreads |= {("cage", "day"): 0.7, ("animal_id", "day"): 0.7} if "day" in mice else {}
    for keys, sd in spreads.items():
        codes = mice.groupby([*keys]).ngroup().to_numpy()
        values = values + rng.normal(0, sd, (codes.max() + 1, studies))[codes]
    return pd.DataFrame(values, mice.index).add_prefix("distance_")


def rates(design, studies):
    """By term: how often nothing is rejected, and how often an interval holds a planted effect."""
    mice, factors, cage_sd = DESIGNS[design]
    null = compare_groups(mice.join(simulate(mice, cage_sd, studies, 0)), factors)
    planted = simulate(mice, cage_sd, studies, 1).add(2 * mice["ko"], axis=0)
    found = compare_groups(mice.join(planted), factors)
    assert null["p_value"].notna().all()
    clear = (found["difference_low"] > 0) | (found["difference_high"] < 0)
    assert clear.equals(found["p_value"] < 0.05)
    truth = 2 * (found["term"] == "ko")
    held = (found["difference_low"] < truth) & (truth < found["difference_high"])
    return (null["p_value"] < 0.05).groupby(null["term"]).mean(), held.groupby(found["term"]).mean()


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS)
def test_error_rates_in_1000_studies(design):
    rejected, held = rates(design, 1000)
    print(f"\n{design}: rejected {rejected.tolist()}, covered {held.tolist()}")
    assert rejected.between(0.03, 0.07).all()
    assert held.between(0.92, 0.98).all()


def test_error_rates_in_200_studies():
    rejected, held = rates("four cages of three", 200)
    assert 0.01 <= rejected["ko"] <= 0.09
    assert 0.91 <= held["ko"] <= 0.99


def one(mice, seed=0):
    return mice.assign(distance_cm=simulate(mice, 1, 1, seed)["distance_0"])


def test_full_cages_give_the_t_test_of_their_means():
    mice = one(EVEN)
    (row,) = compare_groups(mice, "ko").itertuples()
    test = stats.ttest_ind(*mice["distance_cm"].to_numpy().reshape(2, 4, 3).mean(2)[::-1])
    expected = [test.pvalue, 6, *test.confidence_interval()]
    assert_allclose([row.p_value, row.df, row.difference_low, row.difference_high], expected)
    assert (row.test, row.unit, row.units, row.n) == ("mixed model", "cage", 8, 12)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(3))
def test_uneven_cages_give_the_estimate_of_statsmodels_own_fit(seed):
    mice = one(UNEVEN, seed)
    fit = smf.mixedlm("distance_cm ~ ko", mice, groups="cage").fit(method="powell")
    (row,) = compare_groups(mice, "ko").itertuples()
    assert row.difference == pytest.approx(fit.params["ko"], abs=2e-3)
    assert row.df == 6
    error = (row.difference_high - row.difference) / stats.t.ppf(0.975, 6)
    assert error == pytest.approx(fit.bse["ko"], rel=0.1)


def test_two_factors_of_strangers_give_type_three_anova():
    mice = one(CROSSED).drop(columns="cage", index=[0, 1, 20])
    anova = sm.stats.anova_lm(smf.ols("distance_cm ~ C(ko, Sum) * C(sex, Sum)", mice).fit(), typ=3)
    effects = compare_groups(mice, "ko,sex")
    assert_allclose(effects["p_value"], anova["PR(>F)"].iloc[1:4])
    assert set(effects["test"]) == {"two-way ANOVA"}


def test_two_days_give_the_t_tests_of_sums_and_changes():
    mice = one(twice(EVEN)).drop(columns="cage")
    first, second = mice["distance_cm"].to_numpy().reshape(2, 2, 12)
    tests = [stats.ttest_ind(*values).pvalue for values in (first + second, second - first)]
    assert_allclose(compare_groups(mice, ["ko", "day"])["p_value"][[0, 2]], tests)
    paired = stats.ttest_rel(first.ravel(), second.ravel()).pvalue
    assert_allclose(compare_groups(mice, "day")["p_value"], paired)
    assert_allclose(
        compare_groups(mice, "ko")["df"], stats.ttest_ind(*first + second, equal_var=False).df
    )


def test_holm_corrects_over_the_tested_rows():
    mice = EVEN.join(simulate(EVEN, 1, 3, 0).add(3 * EVEN["ko"], axis=0)).assign(moving_s=1.0)
    effects = compare_groups(mice, "ko").sort_values("p_value")
    expected = np.maximum.accumulate(effects["p_value"][:3] * [3, 2, 1])
    assert_allclose(effects["p_adjusted"], [*expected, np.nan])


@pytest.mark.parametrize(
    ("change", "factors", "why"),
    [
        (lambda t: t.assign(cage=t["ko"]), "ko", "only one cage in 1"),
        (lambda t: t.assign(cage=None, video_id=t["ko"]), "ko", "only one video in 1"),
        (lambda t: t.assign(sex=t["ko"]), "ko,sex", "the two factors are confounded"),
        (lambda t: t.query("ko + sex < 2"), "ko,sex", "no value in 1, 1"),
        (lambda t: t.assign(distance_cm=0.1), "ko,sex", "the values do not vary"),
        (lambda t: t.assign(distance_cm=0.1 + t["ko"]), "ko", "the values do not vary"),
        (
            lambda t: t.assign(distance_cm=t["distance_cm"].where(t["ko"] == 0)),
            "ko",
            "no value in 1",
        ),
        (
            lambda t: t.rename(columns={"distance_cm": "latency_s"}).assign(censored=t.index == 3),
            "ko",
            "some latencies are censored",
        ),
    ],
)
def test_a_design_that_supports_no_test_gets_none(change, factors, why):
    effects = compare_groups(change(one(CROSSED)), factors)
    assert set(effects["no_test"]) == {why}
    given = ["p_value", "p_adjusted", "difference_low", "hedges_g_high", "test"]
    assert effects[given].isna().all(axis=None)


def test_biased_rows_and_numeric_facts_are_not_compared():
    mice = one(EVEN).assign(
        age=9, observed_s=60, arena_width_cm=40, biased=lambda t: t["cage"] == 0
    )
    assert compare_groups(mice, "ko")[["measure", "reference_n"]].to_numpy().tolist() == [
        ["distance_cm", 9]
    ]
    with pytest.raises(DataError, match="Did you mean 'distance_cm'"):
        compare_groups(mice, "ko", measures=["distance"])


@pytest.mark.parametrize(
    "names", [("untreated", "treated"), ("Non-treated", "CNO"), ("naive", "defeated"), ("5", "10")]
)
def test_the_reference_is_the_untreated_group(names):
    mice = one(EVEN).assign(drug=np.array(names)[EVEN["ko"]])
    assert compare_groups(mice, "drug")["reference"][0] == names[0]
