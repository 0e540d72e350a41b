"""The Gaussian kernel score."""

import math
from functools import partial
from numbers import Real

from properly.arrays.libraries import Array, stop_gradient
from properly.arrays.operands import PromotedOperands
from properly.arrays.validation import NanPolicy, as_number
from properly.engines.ir import Operations, Value
from properly.engines.primitives.pairwise.primitive import GaussianKernel
from properly.forecasts.ensemble import Ensemble
from properly.forecasts.labelled import Dims
from properly.scores import vectors
from properly.scores.decorator import score_function
from properly.scores.density import check_bandwidth
from properly.scores.weighting import WEIGHTING_ARRAYS, OutcomeFunction, Weighting, WeightingMethod


@score_function(forecast_type=Ensemble, array_options=("bandwidth", *WEIGHTING_ARRAYS))
def kernel_score(
    forecast: Ensemble,
    observed: Array,
    *,
    bandwidth: Array = 1.0,
    multivariate: bool = False,
    fair: bool | float | None = None,
    lower: Array | None = None,
    upper: Array | None = None,
    chain: OutcomeFunction | None = None,
    weight: OutcomeFunction | None = None,
    weighting: WeightingMethod = "threshold",
    variable_dims: Dims = None,
    nan_policy: NanPolicy = None,
) -> Array:
    r"""Return the Gaussian kernel score of each case. Lower is better.

    With :math:`k(a, b) = \exp(-\|a - b\|^2 / 2h^2)` and draws :math:`X, X'`, the score is

    .. math::
        \frac{1}{2} + \frac{1}{2} E\,k(X, X') - E\,k(X, y),

    half the squared maximum mean discrepancy between the forecast and the observation. The score is
    at most 1, so a single case cannot dominate a mean. The fair score can be negative.

    Parameters
    ----------
    forecast
        An `Ensemble` of at most 1,000,000 members.
    bandwidth
        :math:`h`, in the units of the data: a number from 1e-30 to 1e30, or an array with one value
        per case or variable, which may carry gradients. Choose it independently of the forecasts.
    multivariate
        If True, score vectors laid out as in `energy_score`. Implied by `variable_dims`.
    observed, fair, lower, upper, chain, weight, weighting, variable_dims, nan_policy
        As for `crps` and `energy_score`. With this bounded kernel, ``"rescaled"`` has no `centre`.

    References
    ----------
    Gneiting and Raftery (2007), https://doi.org/10.1198/016214506000001437.

    Examples
    --------
    >>> pr.kernel_score(pr.Ensemble([0.0, 2.0, 7.0]), [3.0, 99.0], bandwidth=2).round(4)
    array([0.1613, 0.6088])
    """
    scalar_bandwidth = 1.0
    if isinstance(bandwidth, (float, int, Real)):
        valid = "a number from 1e-30 to 1e30, or an array"
        scalar_bandwidth = as_number(bandwidth, "bandwidth", lambda h: 1e-30 <= h <= 1e30, valid)
        bandwidth = None  # A scalar is passed as `scalar_bandwidth`, not as an array operand.
    else:
        check_bandwidth(bandwidth)
    vectors.check_point_count(forecast.members.shape[forecast.axis], "members", "kernel score")
    options = Weighting(lower, upper, chain, weight, weighting, None, multivariate, is_bounded=True)
    base_score, omit = partial(_score_operands, scalar_bandwidth), nan_policy == "omit"
    return options.compute_score(base_score, forecast, observed, fair, omit, bandwidth=bandwidth)


def _standardise_values(ops: Operations, values: Value, origin: Value, bandwidth: Value) -> Value:
    is_valid = (bandwidth > 0) & (bandwidth < math.inf)
    difference = values - ops.where(abs(origin) < math.inf, origin, 0.0)
    is_smooth = is_valid & (abs(difference) < math.inf)
    ratio = ops.mask_gradient(is_smooth, difference) / ops.mask_gradient(is_smooth, bandwidth)
    return ops.where(is_valid, ratio, math.nan)


def _standardise_operands(promoted: PromotedOperands) -> PromotedOperands:
    """Replace each value x of "members" and "observed" in `promoted` by (x - observed) / h.

    h is `promoted.arrays["bandwidth"]`. Subtracting first avoids the rounding error of dividing
    values that have a large common offset.
    """
    members, observed = vectors.broadcast_cases(promoted)
    bandwidth = promoted.arrays["bandwidth"]
    if bandwidth.shape[-1] not in (1, members.shape[-1]):
        raise ValueError("with a chain that changes the number of variables, pass one bandwidth")
    per_case = {"origin": stop_gradient(observed), "bandwidth": bandwidth}
    per_member = {name: array[..., None, :] for name, array in per_case.items()}
    members = vectors.evaluate_pointwise(_standardise_values, promoted, members, **per_member)
    observed = vectors.evaluate_pointwise(_standardise_values, promoted, observed, **per_case)
    return promoted.with_arrays(promoted.arrays | {"members": members, "observed": observed})


def _score_operands(bandwidth: float, promoted: PromotedOperands, fair: float, omit: bool) -> Array:
    promoted = _standardise_operands(promoted) if "bandwidth" in promoted.arrays else promoted
    primitive = GaussianKernel(bandwidth, promoted.result_bits == 32)
    compute_score = partial(vectors.run_pairwise, primitive, promoted, fair)
    return vectors.score_with_missing(promoted, omit, compute_score)
