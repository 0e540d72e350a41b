"""One test per use of SciPy's private API, to detect a release that changes that API."""

import numpy as np
import pytest
from scipy import stats

from properly.forecasts.distributions.adapters import scipy_compat


def test_private_scipy_method_names_exist():
    instances = stats.norm, stats.poisson, stats.Normal(), stats.Binomial(n=1, p=0.5)
    names = {
        *scipy_compat.CDF_METHODS,
        *scipy_compat.DENSITY_METHODS,
        *scipy_compat.LOG_DENSITY_METHODS,
        *scipy_compat.SURVIVAL_METHODS,
        *scipy_compat.QUANTILE_METHODS,
        *scipy_compat.SAMPLING_METHODS,
    }
    assert names <= {name for instance in instances for name in dir(instance)}


def test_is_scipy_distribution_identifies_scipy_objects():
    for value in stats.norm, stats.poisson(1), stats.Normal(), stats.multivariate_normal([0, 0]):
        assert scipy_compat.is_scipy_distribution(value)
    assert not scipy_compat.is_scipy_distribution(type("rv_frozen", (), {})())


@pytest.mark.parametrize("instance", [stats.norm, stats.poisson, stats.Normal(mu=1)])
def test_is_generic_class_identifies_scipy_base_classes(instance):
    owners = [cls for cls in type(instance).__mro__ if {"_cdf", "_cdf_formula"} & {*vars(cls)}]
    assert not scipy_compat.is_generic_class(owners[0])
    assert scipy_compat.is_generic_class(owners[1])


def test_get_family_name_returns_scipy_name():
    assert scipy_compat.get_family_name(stats.gamma) == "gamma"


def test_vector_shapes_are_split_once():
    shapes = scipy_compat.parse_shapes(stats.poisson_binom, [0.25, 0.5], loc=1)
    assert shapes == (0.25, 0.5)
    family = scipy_compat.copy_with_split_shapes(stats.poisson_binom, 2)
    assert family.cdf(1, *shapes, 1) == stats.poisson_binom.cdf(1, [0.25, 0.5], 1) == 0.375


def test_parameters_are_read_and_replaced():
    variable = stats.Normal(mu=1.0, sigma=2.0)
    result = scipy_compat.copy_with_parameters(variable, {"mu": np.array(3.0)})
    assert scipy_compat.get_parameters(variable) == {"mu": 1, "sigma": 2}
    assert (variable.cdf(1), result.cdf(3)) == (0.5, 0.5)


def test_is_discrete_variable_identifies_discrete_variables():
    assert scipy_compat.is_discrete_variable(stats.Binomial(n=1, p=0.5))
    assert not scipy_compat.is_discrete_variable(stats.Normal())


def test_has_custom_cdf_formula_detects_cdf_override():
    class Custom(stats.rv_continuous):
        def _shape_info(self):
            return []

        def _cdf(self, x):
            return x

    assert scipy_compat.has_custom_cdf_formula(stats.make_distribution(Custom(a=0, b=1))())
    assert not scipy_compat.has_custom_cdf_formula(stats.make_distribution(stats.expon)())


def test_get_wrapped_family_returns_family_or_none():
    for family, parameters in (stats.gamma, {"a": 2}), (stats.poisson, {"mu": 2}):
        variable = stats.make_distribution(family)(**parameters)
        assert scipy_compat.get_wrapped_family(variable) is family
    assert scipy_compat.get_wrapped_family(stats.Normal()) is None


def test_transforms_are_identified():
    base = stats.Normal(mu=1)
    variables = 2 * base, stats.truncate(base, lb=0), stats.exp(base)
    assert scipy_compat.get_base_variable(base) is None
    assert [scipy_compat.get_base_variable(variable).mu for variable in variables] == [1, 1, 1]
    assert [*map(scipy_compat.is_affine_transform, variables)] == [True, False, False]
    assert [*map(scipy_compat.is_truncation, variables)] == [False, True, False]
    assert [*map(scipy_compat.is_exp_transform, variables)] == [False, False, True]
