"""Tables that list only some of many categories."""

import tracemalloc

import numpy as np
import polars as pl

import properly as pr


def _tables(cases, categories):
    rng = np.random.default_rng(cases)
    sizes = rng.integers(1, 5, cases)
    case = np.repeat(np.arange(cases), sizes)
    place = (rng.integers(categories, size=cases)[case] + np.arange(len(case)) * 3) % categories
    mass = rng.random(len(case))
    mass /= np.bincount(case, mass)[case] * 0.995
    mass = mass.clip(max=1)
    outcome = rng.integers(categories, size=cases)
    outcome[::2] = place[sizes.cumsum() - 1][::2]
    columns = {"model": "a", "location": case, "output_type": "pmf", "output_type_id": place}
    observed = pl.DataFrame({"location": np.arange(cases), "observation": outcome})
    return pl.DataFrame(columns | {"value": mass}), observed


def test_scores_are_those_of_the_full_forecast():
    rows, observed = _tables(200, 31)
    found = pr.score_table(rows, observed, categories=range(31), per_case=True)
    found = found.sort(pl.col("location").cast(pl.Int64))
    masses = np.zeros((200, 31))
    masses[rows["location"], rows["output_type_id"]] = rows["value"]
    forecast, y = pr.Categorical(masses, axis=1), observed["observation"].to_numpy()
    for name, score in {"rps": pr.rps, "brier": pr.brier_score, "log_score": pr.log_score}.items():
        np.testing.assert_allclose(found[name], score(forecast, y), rtol=1e-12)


def test_memory_follows_the_rows_and_not_the_categories():
    tables = _tables(20_000, 10_000)
    tracemalloc.start()
    found = pr.score_table(*tables, categories=range(10_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["n"].sum() == 20_000
    assert peak < 100e6  # A value for each case and category would take 1.6 GB.
