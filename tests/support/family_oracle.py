"""The textbook formulas of each family, in mpmath's arbitrary precision.

The CRPS formulas are those of Jordan, Krüger and Lerch (2019), which lose precision in float64.
`test_definitions.py` checks the same scores against the integral that defines them.
"""

from types import SimpleNamespace

import mpmath as mp
from mpmath import beta, exp, gamma, inf, log, loggamma, ncdf, npdf, pi, sqrt

HALF = mp.mpf(0.5)


def _make_oracle(cdf, log_pdf, crps):
    return SimpleNamespace(cdf=cdf, log_pdf=log_pdf, crps=crps)


def _make_location_scale_oracle(oracle, loc, scale):
    return _make_oracle(
        lambda y: oracle.cdf((y - loc) / scale),
        lambda y: oracle.log_pdf((y - loc) / scale) - log(scale),
        lambda y: scale * oracle.crps((y - loc) / scale),
    )


def _evaluate_continued_fraction(terms):
    """Evaluate 1 / (b0 + a1 / (b1 + ...)) by Lentz's method; `terms` yields pairs (a_i, b_i)."""
    _, value = next(terms)
    c, d = value, 0
    for a, b in terms:
        c, d = b + a / c, 1 / (b + a * d)
        value *= c * d
        if abs(c * d - 1) < 100 * mp.eps:
            return 1 / value
    raise AssertionError


def lower_gamma(a, x):
    if x <= 0:
        return mp.mpf(0)
    if x > a + 50:
        return 1 - upper_gamma(a, x)
    return exp(a * log(x) - x - loggamma(a + 1)) * mp.hyp1f1(1, a + 1, x, maxterms=10**7)


def upper_gamma(a, x):
    if x <= a + 50:
        return 1 - lower_gamma(a, x)
    terms = ((k * (a - k), x - a + 2 * k + 1) for k in range(10**6))
    return exp(a * log(x) - x - loggamma(a)) * _evaluate_continued_fraction(terms)


def incomplete_beta(a, b, x):
    if not 0 < x < 1:
        return mp.mpf(x >= 1)
    if x > (a + 1) / (a + b + 2):
        return 1 - incomplete_beta(b, a, 1 - x)

    def generate_terms():
        yield 0, 1
        for m in range(10**6):
            yield -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)), 1
            yield (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2)), 1

    return x**a * (1 - x) ** b / (a * beta(a, b)) * _evaluate_continued_fraction(generate_terms())


def _avoid_pole(value, pole):
    """Move `value` off the removable singularity `pole` by 1e-30, far below float64 precision."""
    return value + mp.mpf(10) ** -30 if value == pole else value


def make_normal_oracle(loc, scale):
    def crps(z):
        return z * (2 * ncdf(z) - 1) + 2 * npdf(z) - 1 / sqrt(pi)

    return _make_location_scale_oracle(_make_oracle(ncdf, lambda z: log(npdf(z)), crps), loc, scale)


def make_logistic_oracle(loc, scale):
    def cdf(z):
        return 1 / (1 + exp(-z))

    oracle = _make_oracle(cdf, lambda z: log(cdf(z) * cdf(-z)), lambda z: z - 2 * log(cdf(z)) - 1)
    return _make_location_scale_oracle(oracle, loc, scale)


def make_two_piece_exponential_oracle(loc, scale_below, scale_above):
    total = scale_below + scale_above

    def get_scale(z):
        return scale_below if z < 0 else scale_above

    def cdf(z):
        tail = get_scale(z) / total * exp(-abs(z) / get_scale(z))
        return tail if z < 0 else 1 - tail

    def crps(z):
        excess = 2 * get_scale(z) ** 2 / total * (exp(-abs(z) / get_scale(z)) - 1)
        return abs(z) + excess + (scale_below**3 + scale_above**3) / (2 * total**2)

    return _make_location_scale_oracle(
        _make_oracle(cdf, lambda z: -abs(z) / get_scale(z) - log(total), crps), loc, 1
    )


def make_laplace_oracle(loc, scale):
    return make_two_piece_exponential_oracle(loc, scale, scale)


def make_two_piece_normal_oracle(loc, scale_below, scale_above):
    total = scale_below + scale_above

    def get_scale(z):
        return scale_below if z < 0 else scale_above

    def cdf(z):
        tail = 2 * get_scale(z) / total * ncdf(-abs(z) / get_scale(z))
        return tail if z < 0 else 1 - tail

    def crps(z):
        scale, a = get_scale(z), abs(z) / get_scale(z)
        excess = 4 * scale**2 / total * (npdf(a) - a * ncdf(-a) - npdf(0))
        cubes = (scale_below**3 + scale_above**3) / total**2
        return abs(z) + excess + 2 * (sqrt(2) - 1) / sqrt(pi) * cubes

    return _make_location_scale_oracle(
        _make_oracle(cdf, lambda z: log(2 * npdf(z / get_scale(z)) / total), crps), loc, 1
    )


def make_student_t_oracle(df, loc, scale):
    df = _avoid_pole(df, 1)

    def cdf(z):
        tail = incomplete_beta(df / 2, HALF, df / (df + z * z)) / 2
        return tail if z < 0 else 1 - tail

    def log_pdf(z):
        return -(df + 1) / 2 * log(1 + z * z / df) - log(sqrt(df) * beta(HALF, df / 2))

    def crps(z):
        if df <= HALF:
            return inf
        spread = 2 * sqrt(df) * beta(HALF, df - HALF) / beta(HALF, df / 2) ** 2
        return z * (2 * cdf(z) - 1) + (2 * exp(log_pdf(z)) * (df + z * z) - spread) / (df - 1)

    return _make_location_scale_oracle(_make_oracle(cdf, log_pdf, crps), loc, scale)


def make_generalized_pareto_oracle(shape, loc, scale):
    xi = _avoid_pole(_avoid_pole(shape, 0), 1)

    def sf(z):
        return (1 + xi * max(z, 0)) ** (-1 / xi) if xi * max(z, 0) > -1 else mp.mpf(0)

    def crps(z):
        return abs(z) - 2 * (1 - sf(z) ** (1 - xi)) / (1 - xi) + 1 / (2 - xi) if xi < 2 else inf

    def log_pdf(z):
        return (1 + xi) * log(sf(z)) if z >= 0 and sf(z) else -inf

    return _make_location_scale_oracle(_make_oracle(lambda z: 1 - sf(z), log_pdf, crps), loc, scale)


def make_exponential_oracle(scale, loc):
    return make_generalized_pareto_oracle(mp.mpf(0), loc, scale)


def make_gev_oracle(shape, loc, scale):
    xi = _avoid_pole(_avoid_pole(shape, 0), 1)

    def compute_exponent(z):
        return (1 + xi * z) ** (-1 / xi) if xi * z > -1 else inf if xi > 0 else mp.mpf(0)

    def cdf(z):
        return exp(-compute_exponent(z)) if compute_exponent(z) < 10**9 else mp.mpf(0)

    def crps(z):
        if xi >= 2:
            return inf
        t, lower = compute_exponent(z), gamma(1 - xi)
        if not t:
            return z + 1 / xi - 2**xi * gamma(1 - xi) / xi
        if t < 500:
            lower = t ** (1 - xi) / (1 - xi) * exp(-t) * mp.hyp1f1(1, 2 - xi, t)
        return (z + 1 / xi) * (2 * cdf(z) - 1) - (2**xi * gamma(1 - xi) - 2 * lower) / xi

    def log_pdf(z):
        return (1 + xi) * log(compute_exponent(z)) - compute_exponent(z) if xi * z > -1 else -inf

    return _make_location_scale_oracle(_make_oracle(cdf, log_pdf, crps), loc, scale)


def make_gamma_oracle(shape, scale):
    def crps(z):
        term = z * (2 * lower_gamma(shape, z) - 1) - shape * (2 * lower_gamma(shape + 1, z) - 1)
        return term - 1 / beta(HALF, shape)

    def log_pdf(z):
        return (shape - 1) * log(z) - z - loggamma(shape) if z >= 0 else -inf

    return _make_location_scale_oracle(
        _make_oracle(lambda z: lower_gamma(shape, z), log_pdf, crps), 0, scale
    )


def make_weibull_oracle(shape, scale):
    def compute_exponent(z):
        return min(max(z, 0) ** shape, 10**9)

    def crps(z):
        t, mean = compute_exponent(z), gamma(1 + 1 / shape)
        term = z * (1 - 2 * exp(-t)) - 2 * mean * lower_gamma(1 + 1 / shape, t)
        return term + mean * 2 ** (-1 / shape)

    def log_pdf(z):
        return log(shape) + (shape - 1) * log(z) - z**shape if z >= 0 else -inf

    standard = _make_oracle(lambda z: -mp.expm1(-compute_exponent(z)), log_pdf, crps)
    return _make_location_scale_oracle(standard, 0, scale)


def make_beta_oracle(a, b):
    def crps(z):
        spread = 2 * beta(2 * a, 2 * b) / (a * beta(a, b) ** 2)
        term = 1 - 2 * incomplete_beta(a + 1, b, z) - spread
        return z * (2 * incomplete_beta(a, b, z) - 1) + a / (a + b) * term

    def log_pdf(z):
        return (a - 1) * log(z) + (b - 1) * log(1 - z) - log(beta(a, b)) if 0 <= z <= 1 else -inf

    return _make_oracle(lambda z: incomplete_beta(a, b, z), log_pdf, crps)


def make_uniform_oracle(low, high):
    return _make_location_scale_oracle(make_beta_oracle(mp.mpf(1), mp.mpf(1)), low, high - low)


def _exponentiate_oracle(inner, crps):
    def cdf(y):
        return inner.cdf(log(y)) if y > 0 else mp.mpf(0)

    return _make_oracle(
        cdf, lambda y: inner.log_pdf(log(y)) - log(y) if y > 0 else -inf, lambda y: crps(y, cdf(y))
    )


def make_log_normal_oracle(loc, scale):
    def crps(y, cdf):
        part = ncdf((log(y) - loc) / scale - scale) if y > 0 else 0
        return y * (2 * cdf - 1) - 2 * exp(loc + scale**2 / 2) * (part - ncdf(-scale / sqrt(2)))

    return _exponentiate_oracle(make_normal_oracle(loc, scale), crps)


def make_log_logistic_oracle(loc, scale):
    s = _avoid_pole(scale, 1)

    def crps(y, cdf):
        part = cdf ** (1 + s) / (1 + s) * mp.hyp2f1(1 + s, s, 2 + s, cdf)
        term = y * (2 * cdf - 1) - exp(loc) * (2 * part - gamma(1 + s) * gamma(2 - s))
        return term if s < 2 else inf

    return _exponentiate_oracle(make_logistic_oracle(loc, scale), crps)


def make_log_laplace_oracle(loc, scale):
    s = _avoid_pole(scale, 1)

    def crps(y, cdf):
        if y < exp(loc):
            part = (1 - (2 * cdf) ** (1 + s)) / (1 + s)
        else:
            part = -(1 - (y / exp(loc)) ** ((s - 1) / s)) / (1 - s)
        return y * (2 * cdf - 1) + exp(loc) * (s / (4 - s * s) + part) if s < 2 else inf

    return _exponentiate_oracle(make_laplace_oracle(loc, scale), crps)


def _make_discrete_oracle(cdf, log_mass, crps):
    return _make_oracle(
        lambda y: cdf(mp.floor(y)) if y >= 0 else mp.mpf(0),
        lambda y: log_mass(y) if y >= 0 and y == mp.floor(y) else -inf,
        crps,
    )


def make_poisson_oracle(mean):
    def log_mass(k):
        return k * log(mean) - mean - loggamma(k + 1)

    def crps(y):
        spread = mean * exp(-2 * mean) * (mp.besseli(0, 2 * mean) + mp.besseli(1, 2 * mean))
        term = 2 * mean * exp(oracle.log_pdf(mp.floor(y)))
        return (y - mean) * (2 * oracle.cdf(y) - 1) + term - spread

    oracle = _make_discrete_oracle(lambda k: upper_gamma(k + 1, mean), log_mass, crps)
    return oracle


def make_negative_binomial_oracle(size, mean):
    p = size / (size + mean)

    def log_mass(k):
        return size * log(p) + k * log(1 - p) - log((size + k) * beta(size, k + 1))

    def crps(y):
        shifted = incomplete_beta(size + 1, mp.floor(y), p) if y >= 1 else 0
        spread = mp.hyp2f1(size + 1, HALF, 2, -4 * (1 - p) / p**2, maxterms=10**6, maxprec=10**5)
        return y * (2 * oracle.cdf(y) - 1) - mean * (2 * shifted - 1 + spread / p)

    oracle = _make_discrete_oracle(lambda k: incomplete_beta(size, k + 1, p), log_mass, crps)
    return oracle


def _make_tabulated_oracle(masses):
    def crps(y):
        total, below = max(-y, 0) + max(y - len(masses), 0), 0
        for k, mass in enumerate(masses):
            below += mass
            fraction = min(max(y - k, 0), 1)
            total += fraction * below**2 + (1 - fraction) * (1 - below) ** 2
        return total

    return _make_discrete_oracle(
        lambda k: mp.fsum(masses[: int(k) + 1]),
        lambda k: log(masses[int(k)]) if k < len(masses) else -inf,
        crps,
    )


def make_binomial_oracle(trials, prob):
    n = int(trials)
    return _make_tabulated_oracle(
        [mp.binomial(n, k) * prob**k * (1 - prob) ** (n - k) for k in range(n + 1)]
    )


def make_hypergeometric_oracle(successes, failures, draws):
    combinations = [
        mp.binomial(successes, k) * mp.binomial(failures, draws - k) for k in range(int(draws) + 1)
    ]
    total = mp.fsum(combinations)
    return _make_tabulated_oracle([count / total for count in combinations])


ORACLE_FACTORIES = {
    "Normal": make_normal_oracle,
    "Logistic": make_logistic_oracle,
    "TwoPieceExponential": make_two_piece_exponential_oracle,
    "Laplace": make_laplace_oracle,
    "TwoPieceNormal": make_two_piece_normal_oracle,
    "StudentT": make_student_t_oracle,
    "GeneralizedPareto": make_generalized_pareto_oracle,
    "Exponential": make_exponential_oracle,
    "GEV": make_gev_oracle,
    "Gamma": make_gamma_oracle,
    "Weibull": make_weibull_oracle,
    "Beta": make_beta_oracle,
    "Uniform": make_uniform_oracle,
    "LogNormal": make_log_normal_oracle,
    "LogLogistic": make_log_logistic_oracle,
    "LogLaplace": make_log_laplace_oracle,
    "Poisson": make_poisson_oracle,
    "NegativeBinomial": make_negative_binomial_oracle,
    "Binomial": make_binomial_oracle,
    "Hypergeometric": make_hypergeometric_oracle,
}
