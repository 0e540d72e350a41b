"""User-defined CDFs with jumps, compared with direct sums and integrals."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats
from torch import distributions as td

import properly as pr
from properly import metrics
from properly.forecasts.external import as_forecast


class NormalWithAtoms(td.Distribution):
    """A unit-variance normal, censored at `bounds` and mixed with point masses.

    `atoms` maps the location of each point mass to its probability.
    """

    arg_constraints, support = {}, td.constraints.real

    def __init__(self, loc, bounds=(-math.inf, math.inf), atoms=None, is_at_least=torch.ge):
        self.loc, self.bounds, self.atoms, self.is_at_least = loc, bounds, atoms or {}, is_at_least
        self.weight, self.evaluation_count = 1 - sum(self.atoms.values()), 0
        super().__init__(loc.shape, validate_args=False)

    def cdf(self, value):
        self.evaluation_count += value.numel()
        result = torch.special.ndtr(value - self.loc)
        result = torch.where(self.is_at_least(value, self.bounds[0]), result, 0.0)
        result = self.weight * torch.where(self.is_at_least(value, self.bounds[1]), 1.0, result)
        for position, mass in self.atoms.items():
            result = result + mass * self.is_at_least(value, position).to(value.dtype)
        return result

    def log_prob(self, value):
        return math.log(self.weight / math.sqrt(2 * math.pi)) - (value - self.loc) ** 2 / 2


def compute_cdf(x, loc, bounds=(-math.inf, math.inf), atoms=None, is_at_least=np.greater_equal):
    atoms = atoms or {}
    censored = np.where(is_at_least(x, bounds[1]), 1, stats.norm.cdf(x - loc))
    censored = censored * is_at_least(x, bounds[0]) * (1 - sum(atoms.values()))
    return censored + sum(mass * is_at_least(x, position) for position, mass in atoms.items())


def integrate_crps(cdf, y, breakpoints):
    edges = np.unique(np.clip([-12, 12, y, *breakpoints], -12, 12))
    nodes, weights = np.polynomial.legendre.leggauss(80)
    half_widths = np.diff(edges)[:, None] / 2
    x = edges[:-1, None] + half_widths * (nodes + 1)
    return ((cdf(x) - (x >= y)) ** 2 * weights * half_widths).sum()


LOC = np.array([-1.5, 0.2, 0.9, 2.5])
OPTIONS = {
    "censored at 0": {"bounds": (0.0, math.inf)},
    "censored twice": {"bounds": (-0.3, 1.7)},
    "interior atoms": {"atoms": {-0.3: 0.6, 0.0: 0.001, 1.7: 0.1}},
}
OBSERVED = np.array([0.0, -0.3, 1.7, 0.4])


@pytest.mark.parametrize(
    ("name", "is_at_least"), [*[(name, torch.ge) for name in OPTIONS], ("censored twice", torch.gt)]
)
@pytest.mark.slow
def test_scores_match_definition_for_left_and_right_continuous_cdfs(name, is_at_least):
    options, y = OPTIONS[name], torch.tensor(OBSERVED)
    dist = NormalWithAtoms(torch.tensor(LOC), **options, is_at_least=is_at_least)
    right = compute_cdf(OBSERVED, LOC, **options)
    left = compute_cdf(OBSERVED, LOC, **options, is_at_least=np.greater)
    draws = pr.pit(pr.Bernoulli(np.ones(4)), 1, rng=3)
    np.testing.assert_allclose(pr.pit(dist, y, rng=3), left + draws * (right - left), atol=1e-7)
    overlap = (np.minimum(right, 0.8) - np.maximum(left, 0.2)).clip(0)
    is_atom = right > left
    covered = np.divide(overlap, right - left, 1.0 * (abs(right - 0.5) < 0.3), where=is_atom)
    np.testing.assert_allclose(pr.coverage(dist, y, level=0.6), covered, atol=1e-9)
    log_scores = np.where(is_atom, -np.log(right - left + ~is_atom), -dist.log_prob(y).numpy())
    np.testing.assert_allclose(pr.log_score(dist, y), log_scores, 1e-9)
    expected = [
        integrate_crps(lambda x, loc=loc: compute_cdf(x, loc, **options), value, OBSERVED)
        for loc, value in zip(LOC, OBSERVED, strict=True)
    ]
    np.testing.assert_allclose(pr.crps(dist, y), expected, 1e-8)


def test_quantile_at_point_mass_is_exact():
    dist = NormalWithAtoms(torch.tensor(LOC), bounds=(-0.3, 1.7))
    quantiles = as_forecast(dist).quantile(0.4).numpy()
    assert quantiles[[0, 3]].tolist() == [-0.3, 1.7]
    np.testing.assert_allclose(quantiles, stats.norm.ppf(0.4, LOC).clip(-0.3, 1.7), 1e-9)


def test_gradients_are_accurate_near_point_masses():
    loc, y = torch.tensor(LOC, requires_grad=True), torch.tensor(OBSERVED + 0.1, requires_grad=True)
    scores = pr.crps(NormalWithAtoms(loc, bounds=(-0.3, 1.7)), y)
    loc_gradient, y_gradient = torch.autograd.grad(scores.sum(), [loc, y])

    def differentiate_integrand(x, loc, y):
        return -2 * (stats.norm.cdf(x - loc) - (x >= y)) * stats.norm.pdf(x - loc)

    expected = [
        integrate.quad(differentiate_integrand, -0.3, 1.7, pair, points=pair[1:])[0]
        for pair in zip(LOC, OBSERVED + 0.1, strict=True)
    ]
    np.testing.assert_allclose(loc_gradient, expected, 1e-6)
    np.testing.assert_allclose(
        y_gradient, 2 * compute_cdf(OBSERVED + 0.1, LOC, (-0.3, 1.7)) - 1, 1e-6
    )


@pytest.mark.slow
def test_report_of_calibrated_forecast_needs_few_cdf_evaluations():
    rng = np.random.default_rng(5)
    loc = rng.normal(0, 1.5, 100)
    dist = NormalWithAtoms(torch.tensor(loc).float(), bounds=(0.0, math.inf))
    y = torch.tensor(rng.normal(loc).clip(0), dtype=torch.float32)
    assert pr.report(dist, y, rng=1).verdict[0].startswith("No flaw")
    assert dist.evaluation_count < 10_000 * len(y)
    assert metrics.distribution_metrics_report(dist=dist, y_true=y)["pit_ks"] < 0.15


def test_reflected_point_mass_is_included_in_lower_tail():
    base = NormalWithAtoms(torch.tensor(LOC), bounds=(0.0, math.inf))
    dist = td.TransformedDistribution(base, td.AffineTransform(1.0, -2.0))
    y, mass = torch.ones(4).double(), stats.norm.cdf(-LOC)
    np.testing.assert_allclose(as_forecast(dist).cdf(y), 1)
    np.testing.assert_allclose(pr.log_score(dist, y), -np.log(mass))
    np.testing.assert_allclose(pr.coverage(dist, y, level=0.8), (mass.clip(0.1, 0.9) - 0.1) / mass)


def test_narrow_density_is_not_detected_as_point_mass():
    loc = torch.full((3,), 3e6)
    dist, y = NormalWithAtoms(loc), loc + torch.tensor([0.0, 0.25, 1.0])
    torch.testing.assert_close(pr.log_score(dist, y), -dist.log_prob(y))


class ZeroInflatedExponential(stats.rv_continuous):
    def _cdf(self, x, mass):
        return mass - (1 - mass) * np.expm1(-x)

    def _pdf(self, x, mass):
        return (1 - mass) * np.exp(-x)


def test_scipy_subclass_supports_point_mass_at_support_bound():
    mass, loc = np.array([0.3, 0.9, 0.5]), np.array([0.0, 0.7, -0.1])
    dist, y = ZeroInflatedExponential(a=0)(mass, loc, 2.0), loc + [0, 0, 1]  # noqa: RUF005
    draws = pr.pit(pr.Bernoulli(np.ones(3)), 1, rng=2)
    np.testing.assert_allclose(pr.pit(dist, y, rng=2), [*(draws * mass)[:2], dist.cdf(y)[2]], 1e-6)
    np.testing.assert_allclose(pr.log_score(dist, y), -np.log([0.3, 0.9, dist.pdf(y)[2]]))
    z = (y - loc) / 2
    expected = 2 * (z + 2 * (1 - mass) * np.expm1(-z) + (1 - mass) ** 2 / 2)
    np.testing.assert_allclose(pr.crps(dist, y), expected, 1e-8)


def test_scipy_point_mass_is_detected_despite_loc_scale_rounding():
    class CensoredNormal(stats.rv_continuous):
        def _argcheck(self, bound):
            return np.isfinite(bound)

        def _cdf(self, x, bound):
            return np.where(x < bound, 0, stats.norm.cdf(x))

    dist, y = CensoredNormal()(-LOC / 0.7, LOC, 0.7), np.array([0, 0, 0, 1e-6])
    expected = [*stats.norm.logcdf(0, LOC[:3], 0.7), stats.norm.logpdf(1e-6, LOC[3], 0.7)]
    np.testing.assert_allclose(-pr.log_score(dist, y), expected, 1e-5)


def test_step_cdf_is_scored_as_point_masses():
    positions, masses = np.array([-2.0, 0.1, 0.15, 3.0, 40.0]), np.array([1, 3, 2, 3, 1]) / 10

    class Steps(stats.rv_continuous):
        def _cdf(self, x):
            return (x[..., None] >= positions) @ masses

    y = np.array([0.1, 1.0, 40.0])
    spread = masses @ abs(positions - positions[:, None]) @ masses / 2
    expected = abs(y[:, None] - positions) @ masses - spread
    np.testing.assert_allclose(pr.crps(Steps(), y), expected, 1e-8)
    np.testing.assert_allclose(pr.log_score(Steps(), y[::2]), -np.log([0.3, 0.1]))
