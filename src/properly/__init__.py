"""Exact, fast scores for probabilistic forecasts, from NumPy, PyTorch and JAX."""

import importlib
import sys
from typing import TYPE_CHECKING

from properly.arrays.validation import LeftOutWarning
from properly.calibration.pit import bias, coverage, hpd_level, pit
from properly.calibration.ranks import rank_histogram
from properly.calibration.spread import spread_skill
from properly.calibration.tarp import tarp
from properly.calibration.uniformity import (
    chi2_statistic,
    cvm_statistic,
    ks_statistic,
    pit_histogram,
)
from properly.engines.cpu.threads import get_num_threads, set_num_threads
from properly.engines.explain import engine_of
from properly.engines.policy import use_engine
from properly.forecasts.categorical import Categorical
from properly.forecasts.distributions.adapters import registration as _registration
from properly.forecasts.distributions.families.bernoulli import Bernoulli
from properly.forecasts.distributions.families.normal import Normal
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.piecewise import Binned, Gridded
from properly.forecasts.quantiles import Quantiles
from properly.scores.categories import brier_score, ranked_log_score, rps
from properly.scores.crps import crps, crps_parts, scale_invariant_crps
from properly.scores.decompositions import crps_decomposition, decomposition
from properly.scores.density import censored_log_score, conditional_log_score, log_score
from properly.scores.dominance import dominant_cases
from properly.scores.energy import energy_score, sampled_energy_score
from properly.scores.kernel import kernel_score
from properly.scores.moments import dawid_sebastiani, error_spread_score
from properly.scores.monte_carlo import monte_carlo_error
from properly.scores.quantiles import interval_score, quantile_score, wis, wis_parts
from properly.scores.variogram import variogram_score

if TYPE_CHECKING:  # At run time, the module's `__getattr__` imports these on first use.
    from properly.comparison.compare import compare
    from properly.forecasts.distributions.families.bounded import Beta, Uniform
    from properly.forecasts.distributions.families.discrete import (
        Binomial,
        Hypergeometric,
        NegativeBinomial,
        Poisson,
    )
    from properly.forecasts.distributions.families.extreme_value import (
        GEV,
        Exponential,
        GeneralizedPareto,
        Weibull,
    )
    from properly.forecasts.distributions.families.gamma import CensoredShiftedGamma, Gamma
    from properly.forecasts.distributions.families.laplace import Laplace
    from properly.forecasts.distributions.families.logarithmic import (
        LogLaplace,
        LogLogistic,
        LogNormal,
    )
    from properly.forecasts.distributions.families.logistic import Logistic
    from properly.forecasts.distributions.families.multivariate_normal import MultivariateNormal
    from properly.forecasts.distributions.families.student import StudentT
    from properly.forecasts.distributions.families.two_piece import (
        TwoPieceExponential,
        TwoPieceNormal,
    )
    from properly.forecasts.distributions.mixture import Mixture
    from properly.forecasts.distributions.modifiers import Censored, Truncated, ZeroInflated
    from properly.labelled.reductions import area_weights
    from properly.reports import report
    from properly.tables import score_table

_registration.register_builtin_adapters()

# A pickle, such as a checkpoint from `torch.save(model)`, refers to a score by the module that
# defined it when it was saved. These former modules resolve to this one, which exports every score.
for _name in "crps_parts", "focused_likelihoods", "intervals", "logarithmic", "scale_invariant":
    sys.modules[f"properly.scores.{_name}"] = sys.modules[__name__]
sys.modules["properly.calibration.bias"] = sys.modules[__name__]

__version__ = "0.1.0"

__all__ = [
    "GEV",
    "Bernoulli",
    "Beta",
    "Binned",
    "Binomial",
    "Categorical",
    "Censored",
    "CensoredShiftedGamma",
    "Ensemble",
    "Exponential",
    "Gamma",
    "GeneralizedPareto",
    "Gridded",
    "Hypergeometric",
    "Laplace",
    "LeftOutWarning",
    "LogLaplace",
    "LogLogistic",
    "LogNormal",
    "Logistic",
    "Mixture",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Quantiles",
    "StudentT",
    "Truncated",
    "TwoPieceExponential",
    "TwoPieceNormal",
    "Uniform",
    "Weibull",
    "ZeroInflated",
    "area_weights",
    "bias",
    "brier_score",
    "censored_log_score",
    "chi2_statistic",
    "compare",
    "conditional_log_score",
    "coverage",
    "crps",
    "crps_decomposition",
    "crps_parts",
    "cvm_statistic",
    "dawid_sebastiani",
    "decomposition",
    "dominant_cases",
    "energy_score",
    "engine_of",
    "error_spread_score",
    "get_num_threads",
    "hpd_level",
    "interval_score",
    "kernel_score",
    "ks_statistic",
    "log_score",
    "monte_carlo_error",
    "pit",
    "pit_histogram",
    "quantile_score",
    "rank_histogram",
    "ranked_log_score",
    "report",
    "rps",
    "sampled_energy_score",
    "scale_invariant_crps",
    "score_table",
    "set_num_threads",
    "spread_skill",
    "tarp",
    "use_engine",
    "variogram_score",
    "wis",
    "wis_parts",
]

_LAZY_EXPORTS = {
    "comparison.compare": ["compare"],
    "forecasts.distributions.families.bounded": ["Beta", "Uniform"],
    "forecasts.distributions.families.discrete": [
        "Binomial",
        "Hypergeometric",
        "NegativeBinomial",
        "Poisson",
    ],
    "forecasts.distributions.families.extreme_value": [
        "GEV",
        "Exponential",
        "GeneralizedPareto",
        "Weibull",
    ],
    "forecasts.distributions.families.gamma": ["CensoredShiftedGamma", "Gamma"],
    "forecasts.distributions.families.laplace": ["Laplace"],
    "forecasts.distributions.families.logarithmic": ["LogLaplace", "LogLogistic", "LogNormal"],
    "forecasts.distributions.families.logistic": ["Logistic"],
    "forecasts.distributions.families.multivariate_normal": ["MultivariateNormal"],
    "forecasts.distributions.families.student": ["StudentT"],
    "forecasts.distributions.families.two_piece": ["TwoPieceExponential", "TwoPieceNormal"],
    "forecasts.distributions.mixture": ["Mixture"],
    "forecasts.distributions.modifiers": ["Censored", "Truncated", "ZeroInflated"],
    "labelled.reductions": ["area_weights"],
    "reports": ["report"],
    "tables": ["score_table"],
}

# Hide `__getattr__` from type checkers, or they would accept any misspelt attribute name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY_EXPORTS.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"properly.{module}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
