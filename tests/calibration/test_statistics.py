"""The uniformity statistics and the histogram of PIT values match SciPy and NumPy."""

import numpy as np
import pytest
from scipy import stats
from support.engines import run_on_engine

import properly as pr

PIT = np.append(np.random.default_rng(0).beta(1.2, 1, 997), [0, 0.5, 1])
SCIPY = {
    pr.ks_statistic: lambda u: stats.kstest(u, "uniform").statistic,
    pr.cvm_statistic: lambda u: stats.cramervonmises(u, "uniform").statistic,
    pr.chi2_statistic: lambda u: stats.chisquare(np.histogram(u, 10, (0, 1))[0]).statistic,
    pr.pit_histogram: lambda u: np.histogram(u, 10, (0, 1))[0],
}


@pytest.mark.parametrize("engine", ["numpy", "torch", "jax"])
@pytest.mark.parametrize("statistic", SCIPY)
def test_uniformity_statistic_matches_scipy(engine, statistic):
    np.testing.assert_allclose(
        run_on_engine(engine, statistic, PIT.reshape(4, -1)), SCIPY[statistic](PIT)
    )


@pytest.mark.parametrize("statistic", SCIPY)
def test_uniformity_statistic_is_accurate_for_large_float32_input(statistic):
    pit = np.random.default_rng(1).random(10**6, np.float32)
    np.testing.assert_allclose(statistic(pit), SCIPY[statistic](pit.astype(float)), rtol=1e-5)


@pytest.mark.parametrize("statistic", SCIPY)
@pytest.mark.slow
def test_uniformity_statistic_applies_nan_policy(statistic):
    with_missing, expected = np.append(PIT, np.nan), SCIPY[statistic](PIT)
    assert np.isnan(statistic(with_missing)).all()
    with pytest.warns(pr.LeftOutWarning, match="1 of 1,001"):
        np.testing.assert_allclose(statistic(with_missing, nan_policy="omit"), expected)
    traced = run_on_engine("jax", lambda pit: statistic(pit, nan_policy="omit"), with_missing)
    np.testing.assert_allclose(traced, expected)
    with pytest.raises(ValueError, match="pit"):
        statistic(with_missing, nan_policy="raise")


@pytest.mark.parametrize("statistic", SCIPY)
@pytest.mark.parametrize(("pit", "message"), [([0.5, 1.5], "one is 1.5"), ([], "empty")])
def test_invalid_pit_raises(statistic, pit, message):
    with pytest.raises(ValueError, match=message):
        statistic(pit)
