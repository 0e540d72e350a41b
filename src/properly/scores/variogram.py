"""The variogram score."""

import math
from functools import partial

from properly.arrays.libraries import Array, is_on_host
from properly.arrays.operands import PromotedOperands, create_full_array, get_operand_shape
from properly.arrays.shapes import Shape, can_broadcast_to, get_score_shape
from properly.arrays.validation import NanPolicy, as_number, check_values
from properly.engines import dispatch
from properly.engines.primitives.pairwise.primitive import Variogram
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.labelled import Dims
from properly.scores.decorator import score_function
from properly.scores.vectors import check_point_count, score_with_missing
from properly.scores.weighting import WEIGHTING_ARRAYS, OutcomeFunction, Weighting, WeightingMethod


@score_function(
    forecast_type=Ensemble,
    unit_exponent=lambda options: 2 * options.get("p", 0.5),
    array_options=WEIGHTING_ARRAYS,
)
def variogram_score(
    forecast: Ensemble,
    observed: Array,
    *,
    p: float = 0.5,
    pair_weights: Array | None = None,
    fair: bool | float = False,
    lower: Array | None = None,
    upper: Array | None = None,
    chain: OutcomeFunction | None = None,
    weight: OutcomeFunction | None = None,
    weighting: WeightingMethod = "threshold",
    centre: Array | None = None,
    variable_dims: Dims = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the variogram score of each case. Lower is better.

    Over all ordered pairs of variables :math:`(a, b)`, so that each pair counts twice, it is

    .. math::
        \sum_{a, b} w_{ab} \left(|y_a - y_b|^p - \frac{1}{m} \sum_i |x_{ia} - x_{ib}|^p\right)^2.

    This score is far more sensitive to wrong correlations than the energy score, but does not
    detect a bias that all variables share.

    Parameters
    ----------
    forecast, observed, variable_dims, nan_policy
        As for `energy_score`, with at most 1,000,000 variables.
    p
        The exponent of the differences between variables: any positive number.
    pair_weights
        The weights :math:`w_{ab}`, finite and non-negative: one (variables, variables) array, or
        one such array per case. The default is 1 for every pair.
    fair
        True removes the bias due to sampling noise in the mean over members, and can make the score
        negative. False, the default, does not. A fraction blends the two.
    lower, upper, chain, weight, weighting, centre
        As for `energy_score`.

    References
    ----------
    Scheuerer and Hamill (2015), https://doi.org/10.1175/MWR-D-14-00269.1.

    Examples
    --------
    >>> print(pr.variogram_score(pr.Ensemble([[0, 4], [1, 10]], axis=0), [0, 1]))
    4.5
    """
    p = as_number(p, "p", lambda value: 0 < value < math.inf, "a positive number, such as 0.5")
    # Unlike in `crps`, `fair=None` means True even if the members have weights.
    fair = True if fair is None else fair
    options = Weighting(lower, upper, chain, weight, weighting, centre, multivariate=True)
    score, omit = partial(_score_operands, p), nan_policy == "omit"
    return options.compute_score(score, forecast, observed, fair, omit, pair_weights=pair_weights)


def _score_operands(p: float, promoted: PromotedOperands, fair: float, omit: bool) -> Array:
    # The `Variogram` kernel has no bias correction. `compute_rescaled_score` adds the correction
    # that `fair` selects, and applies no other weighting when called like this.
    if fair:
        empirical_score = partial(_score_operands, p)
        return Weighting(multivariate=True).compute_rescaled_score(
            empirical_score, promoted, fair, omit
        )
    xp, members, outcomes = promoted.xp, promoted.arrays["members"], promoted.arrays["observed"]
    member_count, variable_count = members.shape[-2:]
    check_point_count(variable_count, "variables", "variogram score")
    pair_weights = promoted.arrays.get("pair_weights")
    if pair_weights is not None:
        case_shape = get_score_shape(tuple(members.shape[:-2]), tuple(outcomes.shape[:-1]))
        _check_pair_weights(pair_weights, case_shape, variable_count)

    def compute_score(weights: Array | None) -> Array:
        if weights is None:
            weights = create_full_array(promoted, (member_count,), 1 / member_count)
        operands = [members, outcomes, weights, pair_weights]
        return dispatch.run_primitive(Variogram(p, promoted.result_bits == 32), xp, operands)[0]

    score = score_with_missing(promoted, omit, compute_score)
    if pair_weights is not None and not is_on_host(pair_weights):
        is_valid = xp.all((pair_weights >= 0) & (pair_weights < math.inf), axis=(-2, -1))
        score = xp.where(is_valid, score, math.nan)
    return score


def _check_pair_weights(weights: Array, case_shape: Shape, variable_count: int) -> None:
    shape, matrix_shape = get_operand_shape(weights), (variable_count, variable_count)
    if shape[-2:] != matrix_shape or not can_broadcast_to(shape[:-2], case_shape):
        raise ValueError(
            f"pair_weights has shape {shape}; pass one weight for each pair of "
            f"variables, in shape {matrix_shape}, for all cases or for each"
        )
    problem = "must be finite and not negative, but one is {value}; set the diagonal to 0"
    check_values(weights, "pair_weights", lambda w: ~((w >= 0) & (w < math.inf)), problem)
