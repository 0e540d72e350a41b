"""The class attributes, such as `argument_specs`, that describe how to align xarray arguments."""

import inspect

import pytest
import xarray as xr

import properly as pr
from properly.forecasts.base import CoreAxes, Forecast
from properly.forecasts.distributions.base import Distribution
from properly.forecasts.distributions.constraints import POSITIVE, REAL

FORECAST_TYPES = [
    value
    for name in pr.__all__
    if inspect.isclass(value := getattr(pr, name)) and issubclass(value, Forecast)
]


@pytest.mark.parametrize("forecast_type", FORECAST_TYPES)
def test_argument_specs_match_constructor(forecast_type):
    parameters = inspect.signature(forecast_type.__init__).parameters
    specs = forecast_type.argument_specs
    names = {name for name, spec in specs.items() if spec.core_axes is not CoreAxes.NONE}
    assert names <= parameters.keys()
    assert bool(names) == ("dim" in parameters)
    assert forecast_type.main_argument in {None, *names}


def test_new_family_needs_no_argument_specs():
    class NormalByPrecision(Distribution):
        domains = (("loc", REAL), ("precision", POSITIVE))

        def __init__(self, loc, precision):
            super().__init__(loc=loc, precision=precision)

        @staticmethod
        def build_impl(ops, loc, precision):
            return pr.Normal.build_impl(ops, loc, 1 / ops.sqrt(precision))

    loc = xr.DataArray([1.0, 2.0], dims="site", attrs={"units": "K"})
    forecast = NormalByPrecision(loc, loc.copy(data=[4.0, 4.0]).assign_attrs(units="K-2"))
    actual = pr.crps(forecast, loc)
    xr.testing.assert_allclose(actual, pr.crps(pr.Normal(loc, 0.5), loc))
    assert actual.units == "K"
    with pytest.raises(ValueError, match="loc has units 'K'"):
        pr.crps(forecast, loc.assign_attrs(units="m"))
