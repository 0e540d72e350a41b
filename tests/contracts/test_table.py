"""`contracts/table.py` must list every public score and forecast, so that all are tested."""

import pytest
from contracts.table import FORECASTS, NOT_SCORES, PIT_STATISTICS, ROWS, SUMMARY_ROWS

import properly as pr

PUBLIC = {name: getattr(pr, name) for name in set(pr.__all__) - NOT_SCORES}


def test_contract_table_lists_all_public_scores_and_forecasts():
    rows = [*ROWS.values(), *SUMMARY_ROWS.values()]
    forecast_types = {type(row.spec.build_forecast(row.spec.draw_arrays(0))) for row in rows}
    covered = {*forecast_types, *(row.score.function for row in rows), *PIT_STATISTICS}
    assert sorted(name for name, value in PUBLIC.items() if value not in covered) == []


@pytest.mark.parametrize("name", FORECASTS)
@pytest.mark.slow
def test_unsupported_combinations_raise_explicit_errors(name):
    arrays = FORECASTS[name].draw_arrays(0, 2)
    forecast, errors = FORECASTS[name].build_forecast(arrays), []
    for score in {
        row.score.function: row.score for row in [*ROWS.values(), *SUMMARY_ROWS.values()]
    }.values():
        try:
            score(forecast, arrays)
        except (TypeError, ValueError) as error:
            errors.append(error)
    assert errors
    for error in errors:
        traceback = error.__traceback__
        while traceback.tb_next:
            traceback = traceback.tb_next
        assert traceback.tb_frame.f_globals["__name__"].startswith("properly."), error
        assert "NoneType" not in str(error)
