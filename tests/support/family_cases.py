"""One typical example of each distribution class, with a reference built from SciPy."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from scipy import integrate, stats

import properly as pr
from properly.arrays.libraries import get_namespace


class Reference(NamedTuple):
    """A distribution's CDF, density and probability mass functions.

    `breakpoints` holds the points at which they are discontinuous or not differentiable.
    """

    cdf: object
    density: object
    mass: object
    breakpoints: tuple

    def likelihood(self, y):
        return self.mass(y) or self.density(y)

    def integrate_piecewise(self, integrand, lower, upper, *extra_points):
        edges = sorted(
            {lower, upper, *(x for x in (*self.breakpoints, *extra_points) if lower < x < upper)}
        )
        return sum(
            integrate.quad(integrand, a, b, epsabs=1e-12, epsrel=1e-11, limit=200, full_output=1)[0]
            for a, b in itertools.pairwise(edges)
        )

    def crps(self, y, lower=-np.inf, upper=np.inf):
        return self.integrate_piecewise(lambda x: (self.cdf(x) - (x >= y)) ** 2, lower, upper, y)

    def moments(self):
        def compute_signed_tail(x):
            return (x >= 0) - self.cdf(x)

        mean = self.integrate_piecewise(compute_signed_tail, -np.inf, np.inf, 0)
        return mean, self.integrate_piecewise(
            lambda x: 2 * x * compute_signed_tail(x), -np.inf, np.inf, 0
        ) - mean**2


def from_continuous(frozen, *breakpoints):
    ends = [end for end in frozen.support() if np.isfinite(end)]
    return Reference(
        functools.cache(frozen.cdf), frozen.pdf, lambda _: 0, (*ends, frozen.median(), *breakpoints)
    )


def from_discrete(frozen):
    counts = np.arange(frozen.isf(1e-15) + 2)
    table = np.append(0, frozen.cdf(counts))
    return Reference(
        lambda x: table[int(np.clip(np.floor(x) + 1, 0, len(counts)))],
        lambda _: 0,
        frozen.pmf,
        tuple(counts),
    )


def make_point_mass(location):
    return Reference(
        lambda x: float(x >= location), lambda _: 0, lambda x: float(x == location), (location,)
    )


def mix_references(*parts):
    def average_field(field):
        return lambda x: sum(weight * part[field](x) for weight, part in parts)

    return Reference(
        average_field(0),
        average_field(1),
        average_field(2),
        sum((part.breakpoints for _, part in parts), ()),
    )


def truncate_reference(base, lower=-np.inf, upper=np.inf):
    mass_below = base.cdf(lower) - base.mass(lower)
    retained_mass = base.cdf(upper) - mass_below
    return Reference(
        lambda x: np.clip((base.cdf(x) - mass_below) / retained_mass, 0, 1) * (x >= lower),
        lambda x: base.density(x) / retained_mass if lower <= x <= upper else 0,
        lambda x: base.mass(x) / retained_mass if lower <= x <= upper else 0,
        (*base.breakpoints, lower, upper),
    )


def censor_reference(base, lower=-np.inf, upper=np.inf):
    below, above = base.cdf(lower) - base.mass(lower), 1 - base.cdf(upper)
    inside = truncate_reference(base, lower, upper)
    return mix_references(
        (below, make_point_mass(lower)),
        (above, make_point_mass(upper)),
        (1 - below - above, inside),
    )


def _make_two_piece_reference(family, loc, below, above):
    total = below + above
    return mix_references(
        (below / total, truncate_reference(from_continuous(family(loc, below)), upper=loc)),
        (
            above / total,
            truncate_reference(
                from_continuous(family(loc, above)), lower=np.nextafter(loc, np.inf)
            ),
        ),
    )


class Case(NamedTuple):
    build: object
    values: tuple
    reference: Reference

    def build_forecast(self, convert=float):
        return self.build(*map(convert, self.values))


def stack_components(*values):
    if isinstance(values[0], float):
        return np.array(values)
    return get_namespace(values[0]).stack(values, axis=-1)


def _build_normal_mixture(a, b, s, t, w):
    return pr.Mixture(
        pr.Normal(stack_components(a, b, a + b), stack_components(s, t, s)),
        stack_components(w, w, 1 - 2 * w),
        axis=-1,
    )


_NORMAL, _GAMMA = (
    from_continuous(stats.norm(0.6, 1.3)),
    from_continuous(stats.gamma(2.3, scale=0.8)),
)
_LOGISTIC, _T = from_continuous(stats.logistic(0.6, 1.3)), from_continuous(stats.t(4.5, 0.6, 1.3))
_POISSON, _NEGATIVE = from_discrete(stats.poisson(2.7)), from_discrete(stats.nbinom(2.5, 0.45))
_NORMALS = mix_references(
    (0.2, from_continuous(stats.norm(-1, 0.4))),
    (0.2, from_continuous(stats.norm(2.5, 1.5))),
    (0.6, from_continuous(stats.norm(1.5, 0.4))),
)
_MIXING = (-1, 2.5, 0.4, 1.5, 0.2)

FAMILIES = {
    "normal": Case(pr.Normal, (0.6, 1.3), _NORMAL),
    "logistic": Case(pr.Logistic, (0.6, 1.3), _LOGISTIC),
    "laplace": Case(pr.Laplace, (0.6, 1.3), from_continuous(stats.laplace(0.6, 1.3))),
    "t": Case(pr.StudentT, (4.5, 0.6, 1.3), _T),
    "two-piece normal": Case(
        pr.TwoPieceNormal, (0.6, 0.5, 2), _make_two_piece_reference(stats.norm, 0.6, 0.5, 2)
    ),
    "two-piece exponential": Case(
        pr.TwoPieceExponential, (0.6, 2, 0.5), _make_two_piece_reference(stats.laplace, 0.6, 2, 0.5)
    ),
    "exponential": Case(
        lambda rate, loc: pr.Exponential(rate=rate, loc=loc),
        (0.8, -0.2),
        from_continuous(stats.expon(-0.2, 1.25)),
    ),
    "exponential with a mass": Case(
        lambda scale, mass: pr.Exponential(scale=scale, mass=mass),
        (1.3, 0.2),
        mix_references((0.2, make_point_mass(0)), (0.8, from_continuous(stats.expon(0, 1.3)))),
    ),
    "gamma": Case(lambda a, rate: pr.Gamma(a, rate=rate), (2.3, 1.25), _GAMMA),
    "censored shifted gamma": Case(
        lambda a, scale, shift: pr.CensoredShiftedGamma(a, scale=scale, shift=shift),
        (1.7, 1.2, 0.9),
        censor_reference(from_continuous(stats.gamma(1.7, -0.9, 1.2)), 0),
    ),
    "log-normal": Case(
        pr.LogNormal, (0.2, 0.6), from_continuous(stats.lognorm(0.6, scale=np.exp(0.2)))
    ),
    "log-logistic": Case(
        pr.LogLogistic, (0.2, 0.2), from_continuous(stats.fisk(5, scale=np.exp(0.2)))
    ),
    "log-laplace": Case(
        pr.LogLaplace, (0.2, 0.2), from_continuous(stats.loglaplace(5, scale=np.exp(0.2)))
    ),
    "beta": Case(
        lambda a, b, low, high: pr.Beta(a, b, low=low, high=high),
        (2.5, 1.4, -0.5, 3.5),
        from_continuous(stats.beta(2.5, 1.4, -0.5, 4)),
    ),
    "uniform": Case(pr.Uniform, (-0.5, 2.5), from_continuous(stats.uniform(-0.5, 3))),
    "uniform with masses": Case(
        lambda first, last: pr.Uniform(0, 3, low_mass=first, high_mass=last),
        (0.15, 0.3),
        mix_references(
            (0.15, make_point_mass(0)),
            (0.3, make_point_mass(3)),
            (0.55, from_continuous(stats.uniform(0, 3))),
        ),
    ),
    "gev": Case(pr.GEV, (0.2, 0.6, 1.3), from_continuous(stats.genextreme(-0.2, 0.6, 1.3))),
    "gumbel": Case(pr.GEV, (0, 0.6, 1.3), from_continuous(stats.gumbel_r(0.6, 1.3))),
    "gev with an end": Case(
        pr.GEV, (-0.7, 0.6, 1.3), from_continuous(stats.genextreme(0.7, 0.6, 1.3))
    ),
    "pareto": Case(
        pr.GeneralizedPareto, (0.2, -0.2, 1.3), from_continuous(stats.genpareto(0.2, -0.2, 1.3))
    ),
    "pareto with an end and a mass": Case(
        lambda shape, mass: pr.GeneralizedPareto(shape, mass=mass),
        (-0.37, 0.2),
        mix_references((0.2, make_point_mass(0)), (0.8, from_continuous(stats.genpareto(-0.37)))),
    ),
    "weibull": Case(pr.Weibull, (1.7, 1.3), from_continuous(stats.weibull_min(1.7, scale=1.3))),
    "poisson": Case(pr.Poisson, (2.7,), _POISSON),
    "negative binomial": Case(lambda n, p: pr.NegativeBinomial(n, prob=p), (2.5, 0.45), _NEGATIVE),
    "negative binomial by its mean": Case(
        lambda n, mean: pr.NegativeBinomial(n, mean=mean),
        (1.5, 4.5),
        from_discrete(stats.nbinom(1.5, 0.25)),
    ),
    "binomial": Case(lambda p: pr.Binomial(7, p), (0.6,), from_discrete(stats.binom(7, 0.6))),
    "hypergeometric": Case(
        lambda unused: pr.Hypergeometric(9 + 0 * unused, 14, 8),
        (1,),
        from_discrete(stats.hypergeom(23, 9, 8)),
    ),
}

MODIFIED = {
    "censored normal": Case(
        lambda *p: pr.Censored(pr.Normal(*p), 0, 3), (0.6, 1.3), censor_reference(_NORMAL, 0, 3)
    ),
    "censored logistic": Case(
        lambda *p: pr.Censored(pr.Logistic(*p[:2]), p[2]),
        (0.6, 1.3, 0.8),
        censor_reference(_LOGISTIC, 0.8),
    ),
    "censored t": Case(
        lambda *p: pr.Censored(pr.StudentT(*p), upper=3),
        (4.5, 0.6, 1.3),
        censor_reference(_T, upper=3),
    ),
    "censored cauchy": Case(
        lambda *p: pr.Censored(pr.StudentT(*p), 0, 3),
        (1, 0.6, 1.3),
        censor_reference(from_continuous(stats.cauchy(0.6, 1.3)), 0, 3),
    ),
    "censored weibull": Case(
        lambda *p: pr.Censored(pr.Weibull(*p), upper=3),
        (1.7, 1.9),
        censor_reference(from_continuous(stats.weibull_min(1.7, scale=1.9)), upper=3),
    ),
    "censored poisson": Case(
        lambda mean: pr.Censored(pr.Poisson(mean), 1, 3), (2.7,), censor_reference(_POISSON, 1, 3)
    ),
    "truncated normal": Case(
        lambda *p: pr.Truncated(pr.Normal(*p[:2]), *p[2:]),
        (0.6, 1.3, -0.2, 3.3),
        from_continuous(stats.truncnorm(-0.8 / 1.3, 2.7 / 1.3, 0.6, 1.3)),
    ),
    "narrowly truncated normal": Case(
        lambda *p: pr.Truncated(pr.Normal(*p[:2]), *p[2:]),
        (0.6, 1.3, 0.98, 1.03),
        truncate_reference(_NORMAL, 0.98, 1.03),
    ),
    "truncated logistic": Case(
        lambda *p: pr.Truncated(pr.Logistic(*p[:2]), upper=p[2]),
        (0.6, 1.3, 0.45),
        truncate_reference(_LOGISTIC, upper=0.45),
    ),
    "truncated t with masses": Case(
        lambda *p: pr.Truncated(pr.StudentT(*p[:3]), 0, 3, lower_mass=p[3], upper_mass=p[4]),
        (4.5, 0.6, 1.3, 0.15, 0.3),
        mix_references(
            (0.15, make_point_mass(0)),
            (0.3, make_point_mass(3)),
            (0.55, truncate_reference(_T, 0, 3)),
        ),
    ),
    "truncated gamma": Case(
        lambda a, scale, lower: pr.Truncated(pr.Gamma(a, scale=scale), lower),
        (2.3, 0.8, 0.7),
        truncate_reference(_GAMMA, 0.7),
    ),
    "hurdle": Case(
        lambda n, p, mass: pr.ZeroInflated(pr.Truncated(pr.NegativeBinomial(n, prob=p), 1), mass),
        (2.5, 0.45, 0.3),
        mix_references((0.3, make_point_mass(0)), (0.7, truncate_reference(_NEGATIVE, 1))),
    ),
    "zero-inflated poisson": Case(
        lambda mean, mass: pr.ZeroInflated(pr.Poisson(mean), mass),
        (2.7, 0.3),
        mix_references((0.3, make_point_mass(0)), (0.7, _POISSON)),
    ),
    "zero-inflated normal": Case(
        lambda loc, scale, mass: pr.ZeroInflated(pr.Normal(loc, scale), mass),
        (0.6, 1.3, 0.3),
        mix_references((0.3, make_point_mass(0)), (0.7, _NORMAL)),
    ),
    "normal mixture": Case(_build_normal_mixture, _MIXING, _NORMALS),
    "censored mixture": Case(
        lambda *p: pr.Censored(_build_normal_mixture(*p[:-1]), p[-1]),
        (*_MIXING, 0.25),
        censor_reference(_NORMALS, 0.25),
    ),
    "truncated mixture": Case(
        lambda *p: pr.Truncated(_build_normal_mixture(*p), 0, 3),
        _MIXING,
        truncate_reference(_NORMALS, 0, 3),
    ),
    "poisson mixture": Case(
        lambda a, b: pr.Mixture(pr.Poisson(stack_components(a, b)), [1, 3], axis=-1),
        (2.7, 90),
        mix_references((0.25, _POISSON), (0.75, from_discrete(stats.poisson(90)))),
    ),
    "mixture of two families": Case(
        lambda a, loc, w: pr.Mixture(
            [pr.Gamma(a, scale=0.8), pr.Logistic(loc, 1.3)], stack_components(w, 1 - w), axis=-1
        ),
        (2.3, 0.6, 0.35),
        mix_references((0.35, _GAMMA), (0.65, _LOGISTIC)),
    ),
}

CASES = FAMILIES | MODIFIED
OBSERVED = np.array([-1.5, 0, 0.4, 1, 2, 3, 5.5, 12])
