"""`crps` accepts any member axis, strides, broadcastable shapes, dtype and container type."""

import math

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import crps_oracle

import properly as pr
from properly.arrays.shapes import split_into_chunks

parametrize_engines = pytest.mark.parametrize("engine", ["numba", "reference"])
rng = np.random.default_rng(0)


def draw_strided_array(draw, shape):
    """Return a view of random values whose axes are permuted, reversed and strided at random."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in shape]
    stored = np.random.default_rng(len(shape)).random(
        [shape[axis] * abs(steps[axis]) for axis in order]
    )
    return np.asarray(
        stored.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    )


@st.composite
def draw_layout(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 9, 20]), max_size=3))
    broadcastable = [draw(st.sampled_from([length, length, 1])) for length in shape]
    cases, observed = draw(
        st.permutations([shape, broadcastable[draw(st.integers(0, len(shape))) :]])
    )
    axis, size = draw(st.integers(0, len(cases))), draw(st.sampled_from([3, 21]))
    full = [*cases[:axis], size, *cases[axis:]]
    weights = draw(st.sampled_from([None, None, [size], full]))
    return (
        draw_strided_array(draw, full),
        axis,
        draw_strided_array(draw, observed),
        weights and draw_strided_array(draw, weights) + 0.1,
    )


@settings(max_examples=200)
@given(draw_layout(), st.sampled_from(["numba", "reference"]))
@pytest.mark.unoptimised
@pytest.mark.slow
def test_crps_matches_oracle_for_random_memory_layouts(layout, engine):
    x, axis, y, w = layout
    for array in x, y:
        array.flags.writeable = False
    before = x.copy()
    with pr.use_engine(engine):
        actual = pr.crps(pr.Ensemble(x, axis=axis - x.ndim, weights=w), y, fair=0.5)
    np.testing.assert_array_equal(x, before)
    members_last = np.broadcast_to(np.moveaxis(x, axis, -1), (*actual.shape, x.shape[axis]))
    w = w if w is None or w.ndim == 1 else np.moveaxis(w, axis, -1)
    assert actual.shape == np.broadcast_shapes(np.delete(x.shape, axis), y.shape)
    np.testing.assert_allclose(
        actual, crps_oracle.integrate_crps(members_last, y, w, 0.5), atol=1e-13
    )


@given(st.lists(st.integers(1, 30), max_size=4), st.integers(1, 500))
@pytest.mark.slow
def test_chunks_partition_array_within_size_bounds(shape, max_elements):
    visits = np.zeros(shape, int)
    for chunk in split_into_chunks(tuple(shape), max_elements):
        visits[chunk] += 1
        assert min(max_elements / 4, visits.size) <= visits[chunk].size <= max_elements
    assert np.all(visits == 1)


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.slow
def test_chunked_result_is_independent_of_thread_count(
    axis, set_threads, launched_plans, monkeypatch
):
    monkeypatch.setattr("properly.engines.cpu.scheduler._MAX_SERIAL_CHUNKS", 1)
    x = rng.standard_normal((23, 19, 37, 41), "f4")
    y = x.take(0, axis) + 1
    set_threads(1)
    serial = pr.crps(pr.Ensemble(x, axis=axis), y)
    set_threads(7)
    np.testing.assert_array_equal(pr.crps(pr.Ensemble(x, axis=axis), y), serial)
    np.testing.assert_allclose(
        serial, crps_oracle.integrate_crps(np.moveaxis(x, axis, -1), y), rtol=1e-5
    )
    assert len(launched_plans) > 2


@parametrize_engines
@pytest.mark.parametrize(
    ("members", "observed", "result"),
    [
        *[
            (code, code, "f8")
            for code in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f8", ">f8")
        ],
        *[(code, code, "f4") for code in ("f2", "f4", ">f4", jnp.bfloat16)],
        ("i8", "f4", "f4"),
        ("f2", "u8", "f4"),
        ("f4", "f8", "f8"),
        ("f8", "f2", "f8"),
        ("g", "f4", "g"),
    ],
)
def test_crps_promotes_numpy_dtypes(engine, members, observed, result):
    x, y = rng.integers(0, 100, (40, 5)).astype(members), rng.integers(0, 100, 40).astype(observed)
    with pr.use_engine(engine):
        actual = pr.crps(pr.Ensemble(x, axis=1), y)
    assert actual.dtype == np.dtype(result)
    np.testing.assert_allclose(
        actual, crps_oracle.integrate_crps(x.astype(float), y.astype(float)), rtol=1e-6, atol=1e-15
    )


@parametrize_engines
@pytest.mark.parametrize(
    ("members", "observed", "result"),
    [
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float16, torch.int64, torch.float32),
        (torch.float8_e5m2, torch.float32, torch.float32),
        (torch.bfloat16, torch.float64, torch.float64),
        (torch.uint8, torch.int64, torch.float64),
        (torch.bool, torch.float32, torch.float32),
    ],
)
def test_crps_promotes_torch_dtypes(engine, members, observed, result):
    x, y = torch.tensor(rng.integers(0, 100, (40, 5))).to(members), torch.arange(40).to(observed)
    with pr.use_engine(engine):
        actual = pr.crps(pr.Ensemble(x, axis=1), y)
    assert actual.dtype == result
    np.testing.assert_allclose(
        actual, crps_oracle.integrate_crps(x.double(), y.double()), rtol=1e-6, atol=1e-15
    )


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
def test_python_numbers_are_weakly_typed_but_not_rounded(convert):
    x = convert(np.float32([101325, 101326]))
    actual = pr.crps(pr.Ensemble(x, weights=[0.5, 0.5]), 101326.001, fair=False)
    assert actual.dtype == x.dtype
    assert float(actual) == pytest.approx(0.251, rel=1e-6)


def test_float64_weights_promote_result_to_float64():
    forecast = pr.Ensemble(np.float32([0, 2, 7]), weights=np.ones(3))
    assert pr.crps(forecast, np.float32(3), fair=True).dtype == np.float64


@parametrize_engines
@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_masked_values_are_treated_as_missing(engine, dtype):
    fill_value = np.iinfo("i8").max
    x = np.ma.masked_equal(np.array([[2, fill_value, 5, 11]] * 20, dtype), fill_value)
    y = np.ma.array(np.full(20, 4, dtype), mask=np.arange(20) == 1)
    with pr.use_engine(engine):
        omitted = pr.crps(pr.Ensemble(x, axis=1), y, nan_policy="omit")
        assert np.isnan(pr.crps(pr.Ensemble(x, axis=1), y)).all()
        stacked = pr.crps(pr.Ensemble(list(x), axis=1), y, nan_policy="omit")
    assert type(omitted) is np.ndarray
    np.testing.assert_allclose(omitted, np.where(y.mask, np.nan, 1 / 3), rtol=1e-6)
    np.testing.assert_array_equal(stacked, omitted)


def test_mixed_numpy_and_torch_inputs_return_tensor():
    x, y = np.array([[0.0, 2, 7]] * 2), np.ma.array([3.0, 0], mask=[0, 1])
    negative_strides = np.broadcast_to(np.array(3, ">f8"), 2)[::-1]
    for actual, expected in [
        (pr.crps(pr.Ensemble(torch.tensor(x), axis=1), y), [1 / 3, math.nan]),
        (pr.crps(pr.Ensemble(torch.tensor(x), axis=1), negative_strides), [1 / 3, 1 / 3]),
        (pr.crps(pr.Ensemble(x, axis=1), torch.tensor([3, 3])), [1 / 3, 1 / 3]),
    ]:
        assert isinstance(actual, torch.Tensor)
        np.testing.assert_allclose(actual, expected)


def test_crps_accepts_memmap_unaligned_dataframe_and_list_inputs(tmp_path):
    x, y = rng.standard_normal((2000, 30)), rng.standard_normal(2000)
    expected = crps_oracle.integrate_crps(x, y)
    np.save(tmp_path / "members.npy", x)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), float, offset=1).reshape(x.shape)
    for members in (
        np.load(tmp_path / "members.npy", mmap_mode="r"),
        unaligned,
        pd.DataFrame(x),
        x.tolist(),
    ):
        actual = pr.crps(pr.Ensemble(members, axis=1), pd.Series(y))
        assert type(actual) is np.ndarray
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_reference_engine_conforms_to_array_api_standard(weighted):
    x, y, w = rng.random((4, 6)), rng.integers(0, 2, 4), rng.random(6) if weighted else None
    device = array_api_strict.Device("device1")
    forecast = pr.Ensemble(array_api_strict.asarray(x.T, device=device), axis=0, weights=w)
    actual = pr.crps(forecast, y, fair=True)
    assert actual.device == device
    np.testing.assert_allclose(
        np.asarray(actual.to_device(array_api_strict.Device("CPU_DEVICE"))),
        crps_oracle.integrate_crps(x, y, w),
    )


@parametrize_engines
@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize("cases", [(0,), (3, 0)])
def test_empty_input_returns_empty_scores(engine, convert, cases):
    x, y = convert(np.ones((*cases, 5))), convert(np.ones(cases))
    with pr.use_engine(engine):
        assert pr.crps(pr.Ensemble(x, axis=-1), y).shape == cases
        assert pr.crps(pr.Ensemble(x, axis=-1, weights=x), y, fair=False).shape == cases


def test_scalar_observation_returns_numpy_scalar():
    assert type(pr.crps(pr.Ensemble([0, 2, 7]), 3)) is np.float64


def test_nested_lists_preserve_masks_and_gradients():
    masked = np.ma.array([0, 999, 7.0], mask=[0, 1, 0])
    assert pr.crps(pr.Ensemble([[masked]], axis=-1), 3, nan_policy="omit").tolist() == [[0]]
    draws = [torch.tensor([value], requires_grad=True) for value in (1.0, 2.0)]
    pr.crps(pr.Ensemble(draws, axis=0), 0).backward()
    assert [draw.grad.item() for draw in draws] == [1, 0]


MIXED_LISTS = {
    "mixture": lambda v: pr.crps(pr.Mixture([pr.Normal(0, 1), pr.Normal(2, 1)], [v, 0.7]), 0.5),
    "number first": lambda v: pr.crps(pr.Normal([0.7, v], 1.0), 0.5).sum(),
    "weights": lambda v: pr.crps(pr.Ensemble([0, 2 + v], weights=[0.7, v]), 0.5, fair=False),
    "nested": lambda v: pr.crps(pr.Ensemble([[0, 1], [2, v]], axis=1), [0.5, v * v]).sum(),
    "with a tensor argument": lambda v: pr.crps(pr.Normal(v, [0.7, v]), 0.5).sum(),
}


@pytest.mark.parametrize("name", MIXED_LISTS)
@pytest.mark.unoptimised
@pytest.mark.slow
def test_mixed_scalar_and_array_lists_preserve_gradients(name):
    score, step = MIXED_LISTS[name], 1e-6
    expected = score(0.3), (score(0.3 + step) - score(0.3 - step)) / (2 * step)
    torch.compiler.reset()
    for call in score, torch.compile(score, fullgraph=True, backend="eager"):
        leaf = torch.tensor(0.3, requires_grad=True)
        (actual := call(leaf)).backward()
        assert actual.dtype == torch.float32
        np.testing.assert_allclose([actual.item(), leaf.grad], expected, rtol=1e-4)
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(score))(0.3), expected, rtol=1e-6)


def test_mixed_tensor_lists_are_stacked_or_rejected():
    masked = np.ma.array([5.0, 9.0], mask=[0, 1])
    members = pr.Ensemble([[0.1, 0.2], torch.tensor([1, 2]), masked], axis=0).members
    np.testing.assert_array_equal(members, [[0.1, 0.2], [1, 2], [5, np.nan]])
    with pytest.raises(ValueError, match=r"loc cannot be made into one array .* one shape"):
        pr.Normal([torch.zeros(2), 0.7], 1)
    long = [torch.ones((), requires_grad=True), *[0.5] * 64]
    assert pr.Ensemble(long).members.requires_grad
    with pytest.raises(ValueError, match=r"requires grad.* one library"):
        pr.Ensemble(long[::-1])


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, jnp.asarray])
@pytest.mark.parametrize("scale", [1e-45, 1e-200, 1e60])
def test_python_weights_outside_float32_range_are_normalised(convert, scale):
    forecast = pr.Ensemble(convert(np.float32([-4, -1, 2])), weights=[scale, 2 * scale, scale])
    assert float(pr.crps(forecast, 0, fair=False)) == pytest.approx(7 / 8)


@pytest.mark.parametrize("dtype", ["u4", "u8", "g", jnp.bfloat16, "packed"])
@pytest.mark.parametrize("cases", [2, 20_000])
def test_tensor_members_accept_numpy_only_observation_dtypes(dtype, cases):
    y = np.zeros(cases, "u1,f8")["f1"] if dtype == "packed" else np.zeros(cases, dtype)
    x = torch.tensor([[1.0, 2]] * cases, requires_grad=True)
    pr.crps(pr.Ensemble(x, axis=1), y).sum().backward()
    assert x.grad[-1].tolist() == [1, 0]


@pytest.mark.parametrize(("observed", "itemsize"), [(0.5, 4), (0.1, 8)])
def test_python_observation_uses_float64_only_if_inexact_in_float32(
    observed, itemsize, launched_plans
):
    x = torch.tensor([[1.0, 2]] * 20_000, requires_grad=True)
    actual = pr.crps(pr.Ensemble(x, axis=1), observed)
    actual.sum().backward()
    torch.testing.assert_close(actual, torch.full([20_000], 1 - observed))
    assert x.grad[-1].tolist() == [1, 0]
    assert {plan.itemsize for plan in launched_plans} == {itemsize}
