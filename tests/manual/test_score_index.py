"""Each function accepts exactly the forecast types that docs/score-index.md lists for it."""

import inspect
import re

import numpy as np
import pytest
import torch
from scipy import stats
from support.manual_pages import find_code_spans, read_table_rows

import properly as pr

_RNG = np.random.default_rng(0)
NUMBERS, VECTORS = np.tile([0.0, 1, 1, 0], 5), _RNG.normal(size=(20, 2))
SYMMETRIC = [pr.Normal(0, 1), pr.Logistic(0, 1), pr.Laplace(0, 1), pr.StudentT(5)]
FORECASTS = {
    "`Ensemble`": [pr.Ensemble(_RNG.normal(size=(20, 9)), axis=1)],
    "Family": [
        *SYMMETRIC,
        pr.Gamma(1, scale=2),
        pr.Poisson(2),
        pr.Censored(pr.Normal(0, 1), 0),
        pr.Truncated(pr.Logistic(0, 1), -1),
        pr.Mixture([pr.Normal(0, 1), pr.Normal(1, 2)]),
        stats.expon(),
        torch.distributions.Poisson(2.0),
    ],
    "Density": [pr.Binned([-1, 0, 3], [1, 2]), pr.Gridded([-1, 0, 3], [1, 2, 1])],
    "`Quantiles`": [pr.Quantiles([-1, 0, 2], [0.25, 0.5, 0.75])],
    "`Bernoulli`": [pr.Bernoulli(0.3)],
    "`Categorical`": [pr.Categorical([0.3, 0.7])],
    "`Ensemble` of vectors": [pr.Ensemble(_RNG.normal(size=(20, 9, 2)), axis=1)],
    "`MultivariateNormal`": [pr.MultivariateNormal([0, 0], np.eye(2))],
}
OPTIONS = {
    "chain": np.exp,
    "densities": True,
    "level": 0.5,
    "lower": 0.5,
    "multivariate": True,
    "pairs": 4,
    "threshold": 0.5,
    "weighting": "rescaled",
}
ROWS = [
    (find_code_spans(row.pop("Function"))[0], row, VECTORS if heading == "Vectors" else NUMBERS)
    for heading in ("Scores of numbers", "Checks and parts", "Vectors")
    for row in read_table_rows("docs/score-index.md", heading)
]


@pytest.mark.parametrize(("call", "cells", "observed"), ROWS, ids=[row[0] for row in ROWS])
@pytest.mark.slow
def test_listed_combinations_work_and_others_raise_type_error(call, cells, observed):
    name, *options = re.findall(r"\w+", call)
    function, options = getattr(pr, name), {option: OPTIONS[option] for option in options}
    for forecast_type, cell in cells.items():
        for forecast in FORECASTS[forecast_type]:
            if not cell or (cell == "one peak" and isinstance(forecast, (pr.Censored, pr.Mixture))):
                with pytest.raises(TypeError, match=r"[;:] .*(pr\.|=|leave out)"):
                    function(forecast, observed, **options)
                continue
            result = function(forecast, observed, **options)
            if name == "report":
                assert result.verdict
            else:
                assert np.isfinite(
                    np.asarray(result[0] if isinstance(result, tuple) else result)
                ).all()


def test_every_score_function_is_listed():
    public = {name: getattr(pr, name) for name in pr.__all__}
    scores = {
        name
        for name, value in public.items()
        if inspect.isfunction(value) and "forecast" in inspect.signature(value).parameters
    }
    assert scores <= {re.match(r"\w+", call)[0] for call, _, _ in ROWS}
