import math

import pytest
import torch
from assertions import (
    DEVICE,
    RELATIVE_TOLERANCE,
    assert_matches_reference,
    assert_within_tolerance,
    draw_tensor,
    make_scorer,
)
from support import vector_oracle

import properly as pr
from properly.engines.gpu import triton_max_abs
from properly.engines.primitives.pairwise import triton

LOW_DIM_KERNELS = {
    "energy": {"triton_low_dim.fill_energy_scores", "triton_low_dim.fill_energy_gradients"},
    "variogram": {
        "triton_low_dim.fill_variogram_scores",
        "triton_low_dim.fill_variogram_gradients",
    },
}
HIGH_DIM_KERNELS = {
    f"triton_high_dim.fill_{name}" for name in ("pair_sums", "table_entries", "point_gradients")
}
SCORES = {"energy": pr.energy_score, "variogram": pr.variogram_score}
parametrize_score = pytest.mark.parametrize("name", SCORES)
parametrize_length = pytest.mark.parametrize("length", [3, 34])


def draw_inputs(name, cases, points, length, **options):
    """Return random (members, observed) tensors.

    If `name` is "energy", there are `points` members and `length` variables; otherwise the reverse.
    """
    size, variables = (points, length) if name == "energy" else (length, points)
    return draw_tensor(cases, size, variables, **options), draw_tensor(cases, variables, **options)


def assert_matches_definition(
    name, x, y, weights=None, grad_indices=(0, 1), nan_policy="propagate", **options
):
    """Assert that score `name` matches the `reference` engine and, where finite, its definition."""

    def call_score(x, y):
        broadcast_weights = None if weights is None else weights[..., None].expand(x.shape)
        forecast = pr.Ensemble(x, axis=1, weights=broadcast_weights)
        return SCORES[name](forecast, y, nan_policy=nan_policy, **options)

    def to_host(value):
        return value.double().cpu().numpy() if torch.is_tensor(value) else value

    is_valid = y.isfinite().all(1) & x.isfinite().all(2).any(1) & ~x.isinf().any((1, 2))
    arrays = [None if a is None else to_host(a[is_valid]) for a in (x, y, weights)]
    oracle_result = getattr(vector_oracle, f"compute_{name}_score")(
        *arrays, **{k: to_host(v) for k, v in options.items()}
    )
    exact, term = torch.zeros(2, len(x), dtype=torch.float64, device=DEVICE)
    exact[is_valid], term[is_valid] = torch.tensor(oracle_result.astype(float), device=DEVICE)
    score, *gradients = assert_matches_reference(
        call_score, x, y, grad_indices=grad_indices, term=term
    )
    finite = score.isfinite()
    assert_within_tolerance(score[finite], exact[finite], RELATIVE_TOLERANCE * term[finite])
    return score, *gradients


@parametrize_score
@pytest.mark.parametrize(
    ("cases", "points", "length"),
    [(45, 3, 2), (1, 67, 2), (2, 1, 2), (2, 2, 32), (3, 1, 33), (2, 9, 33), (1, 2, 1100)],
)
def test_partial_tiles_and_ties_match_reference(name, cases, points, length, launches):
    assert_matches_definition(name, *draw_inputs(name, cases, points, length, ties=True))
    expected = LOW_DIM_KERNELS[name] if length <= 32 else HIGH_DIM_KERNELS
    assert set(launches) - {"triton_max_abs._reduce_max_abs"} == expected


@pytest.mark.parametrize(("points", "grad_indices"), [(26, ()), (67, (0, 1))])
def test_scores_match_definition_for_even_and_odd_group_counts(points, grad_indices):
    assert_matches_definition(
        "energy", *draw_inputs("energy", 1, points, 33), grad_indices=grad_indices
    )


@parametrize_length
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("energy", {"beta": 0.3, "fair": 0.0}),
        ("energy", {"beta": 2, "fair": 0.5}),
        ("variogram", {"p": 1}),
        ("variogram", {"p": 2}),
        ("variogram", {"p": 0.7}),
    ],
)
def test_exponents_are_accurate_for_near_duplicates_with_large_offset(name, options, length):
    x, y = draw_inputs(name, 1, 3, length, offset=101325, scale=5)
    x[:, 1] = x[:, 0]
    x[:, 1, 0] = x[:, 0, 0].nextafter(x.new_tensor(math.inf))
    assert_matches_definition(name, x, y, **options)


@pytest.mark.usefixtures("approximate_instructions")
@pytest.mark.parametrize(
    ("name", "options"),
    [("energy", {}), ("energy", {"beta": 1.5}), ("variogram", {}), ("variogram", {"p": 0.7})],
)
def test_approximate_instructions_stay_within_tolerance(name, options):
    assert_matches_definition(name, *draw_inputs(name, 7, 3, 3, scale=1e-12), **options)


@parametrize_length
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_squared_distances_do_not_overflow_or_underflow(length, scale):
    x, y = draw_inputs("energy", 1, 3, length, scale=scale)
    x[..., 0] = y[..., 0] = 9e36  # A huge coordinate, equal in all points, must not overflow.
    assert assert_matches_definition("energy", x, y)[0].isfinite().all()


@parametrize_score
@parametrize_length
@pytest.mark.parametrize("policy", ["propagate", "omit"])
def test_missing_and_infinite_values_match_definition(name, length, policy):
    x, y = draw_inputs(name, 7, 3, length)
    x[0, 1, -1] = x[1] = y[2, 0] = x[5, 0, 0] = math.nan
    x[3, 2, 1] = y[4, 1] = x[5, 0, 1] = math.inf
    options = {"beta": 1.5} if name == "energy" else {"p": 1.5}
    x_for_oracle = x.clone()
    x_for_oracle[5, 0, 1] = math.nan  # The oracle cannot handle infinity in a missing member.
    score, member_gradient, observed_gradient = assert_matches_definition(
        name, x_for_oracle, y, nan_policy=policy, **options
    )
    assert score.isfinite().sum() == (3 if policy == "omit" else 1)
    assert score.isinf().sum() == 2
    assert not member_gradient[x.isnan().any(2) | ~score.isfinite()[:, None]].any()
    assert not observed_gradient[~score.isfinite()].any()
    repeated = SCORES[name](pr.Ensemble(x, axis=1), y, nan_policy=policy, **options)
    torch.testing.assert_close(repeated, score, rtol=0, atol=0, equal_nan=True)


@parametrize_score
@parametrize_length
def test_weighted_members_match_definition(name, length, launches):
    x, y = draw_inputs(name, 2, 3, length)
    weights = draw_tensor(*x.shape[:2]).abs()
    weights[0, 1] = 0
    options = {"fair": 0.5} if name == "energy" else {"pair_weights": draw_tensor(3, 3).abs().T}
    assert_matches_definition(name, x, y, weights, **options)
    assert any("gradient" in kernel for kernel in launches)


@parametrize_length
def test_per_case_pair_weights_match_reference(length, launches):
    x, y = draw_tensor(2, 2, length, 3), draw_tensor(2, 2, 3)
    call = make_scorer(pr.variogram_score, 2, pair_weights=draw_tensor(2, 1, 3, 3).abs())
    assert_matches_reference(call, x, y, term=6)
    assert any("gradient" in kernel for kernel in launches)


@parametrize_score
@parametrize_length
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_members_match_definition(name, length, dtype):
    x, y = draw_inputs(name, 1, 2, length, dtype=dtype, scale=1e3)
    assert_matches_definition(name, x, y if dtype == torch.float16 else y.float())


@parametrize_score
@parametrize_length
def test_strided_members_and_broadcast_observations_match_reference(name, length):
    size, variables = (2, length) if name == "energy" else (length, 2)
    x = draw_tensor(variables + 1, 2, size, 3)[1:, :, :, ::2].permute(3, 2, 1, 0)
    y = draw_tensor(variables, 2).T
    assert_matches_reference(make_scorer(SCORES[name], 1), x, y, term=100)
    assert_matches_reference(
        make_scorer(SCORES[name], 0), x[0, :, 0], y, grad_indices=(1,), term=100
    )


@parametrize_score
@pytest.mark.parametrize(("points", "length", "entries"), [(9, 33, 80), (2, 192, 12)])
def test_large_table_is_processed_in_slices(name, points, length, entries, launches, monkeypatch):
    monkeypatch.setattr(triton, "_MAX_TABLE_ENTRIES", entries)
    cases = 1 if points > 2 else 3
    assert_matches_definition(name, *draw_inputs(name, cases, points, length))
    parts = launches.count("triton_high_dim.fill_table_entries") // 2
    assert parts > 1
    # If `length` is large, the backward pass reuses the forward pass's pairwise sums, so the
    # kernel that computes them runs once per slice instead of twice.
    assert launches.count("triton_high_dim.fill_pair_sums") == parts * (1 if length > 100 else 2)


def test_max_abs_propagates_non_finite_values_across_chunks():
    x, actual = draw_tensor(3, 40_000), torch.empty(3, device=DEVICE)
    x[0, -1], x[1, 20_000] = math.nan, -math.inf
    triton_max_abs.fill_max_abs(actual, x)
    torch.testing.assert_close(actual, x.abs().amax(1), equal_nan=True)
