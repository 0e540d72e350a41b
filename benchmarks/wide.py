"""Time the public functions against other libraries on random input; list the lowest speed-ups."""

import argparse
import itertools
import math
import re
import secrets
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks import report
from benchmarks.measure import Call, make_memory_bound_call
from benchmarks.wide_calls import FLOOR_KEY, get_interfaces
from benchmarks.wide_draws import InputSpec, draw_input_spec, draw_log_uniform
from benchmarks.wide_scores import FAMILY_SCORES, SCORES

_SECONDS_PER_ROUND = 0.01
# The limits on warm-up. properly compiles code for small input only after many repeated calls.
_WARM_CALLS, _WARM_SECONDS = 1100, 1.5
# A library this many times slower than the fastest is not timed on larger input.
_MAX_PEER_SLOWDOWN = 3
# Above this many pairwise differences, an implementation that stores them may run out of memory.
_MAX_PAIRWISE_ELEMENTS = 1 << 26
_MAX_PAIRWISE_MEMBERS = 64
_CLIFF_FACTOR = 2
_FAMILIES_PER_RUN = 6
# Input sizes are capped so that the fastest other library takes at most about this long.
_MAX_PEER_SECONDS = 2.0


class Timing(NamedTuple):
    """The timing of one call at one input size. Times are in seconds."""

    scale: str
    description: dict[str, str]
    seconds: float
    floor: float
    peer_seconds: float
    peer_name: str

    @property
    def ratio(self) -> float:
        """The time of the fastest other library divided by the time of properly."""
        return self.peer_seconds / self.seconds

    def format_cells(self) -> dict[str, str]:
        """Format this timing as one table row: a dict from column heading to cell text."""
        return self.description | {
            "properly": report.format_duration(self.seconds),
            "Fastest peer": self.peer_name,
            "Ratio": f"**{self.ratio:.2f}x**",
            "Over reading": f"{self.seconds / self.floor:,.0f}x",
        }


def _measure_min_time(call: Call, seconds: float = _SECONDS_PER_ROUND) -> float:
    times, deadline = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _read_arrays(*arrays: np.ndarray) -> None:
    for array in arrays:
        array.max()
    np.empty_like(arrays[0]).fill(0)


def _warm_up_call(call: Call) -> None:
    call()
    for _ in range(min(_WARM_CALLS, int(_WARM_SECONDS / _measure_min_time(call)))):
        call()


class _Trial:
    """Times `SCORES[name]` on input described by `spec`, through an `interface` like "xarray"."""

    def __init__(self, name: str, interface: str, spec: InputSpec) -> None:
        self._name, self._interface, self._spec = name, interface, spec
        self._score, self._dropped = SCORES[name], set()
        self._max_value_count = math.inf
        self._build = get_interfaces(name, self._score)[interface]

    def _describe_input(self, spec: InputSpec, values: int) -> dict[str, str]:
        shape = " x ".join(f"{length:,}" for length in spec.get_shape(values))
        input_text = f"{shape}, {spec.dtype}, {spec.layout}, {spec.data}"
        return {"Function": self._name, "Through": self._interface, "Input": input_text}

    def _should_run_peer(self, peer: str, shape: tuple[int, ...]) -> bool:
        if "pairs" not in peer or ("numba" in peer and self._score.is_quadratic):
            return peer not in self._dropped
        has_few_members = self._score.is_quadratic or shape[1] <= _MAX_PAIRWISE_MEMBERS
        return (
            has_few_members
            and peer not in self._dropped
            and np.prod(shape) * max(shape[1:]) <= _MAX_PAIRWISE_ELEMENTS
        )

    def _filter_runnable_peers(
        self, calls: dict[str, Call], shape: tuple[int, ...]
    ) -> dict[str, Call]:
        peers = {}
        for name, call in calls.items():
            if self._should_run_peer(name, shape):
                try:
                    call()
                    peers[name] = call
                except Exception:  # Other libraries reject some dtypes, layouts and values.
                    self._dropped.add(name)
        return peers

    def measure_time_at_size(self, scale: str, values: int) -> Iterator[Timing]:
        """Yield one `Timing` for an input of about `values` elements, labelled with `scale`.

        Yield nothing if no other library accepts the input.
        """
        values = int(min(values, self._max_value_count))
        arrays = self._spec.generate_arrays(values)
        call, peers = self._build(self._score, arrays)
        if FLOOR_KEY in peers:
            floor_calls = [peers.pop(FLOOR_KEY)]
        else:  # `floor`, the time to read the input, is the faster of a serial and a parallel read.
            floor_calls = [
                partial(_read_arrays, *arrays),
                make_memory_bound_call(arrays[0], *arrays),
            ]
        peers = self._filter_runnable_peers(peers, arrays[1].shape)
        if not peers:
            return
        _warm_up_call(call) if scale == "tiny" else call()
        seconds = _measure_min_time(call)
        times = {name: _measure_min_time(peer_call) for name, peer_call in peers.items()}
        fastest = min(times, key=times.__getitem__)
        seconds = min(seconds, _measure_min_time(call))
        peer = min(times[fastest], _measure_min_time(peers[fastest]))
        # Tiny input measures only call overhead, so do not drop slow libraries because of it.
        if scale != "tiny":
            self._dropped |= {name for name in times if times[name] > _MAX_PEER_SLOWDOWN * peer}
        if peer > _SECONDS_PER_ROUND:
            self._max_value_count = max(values, values * _MAX_PEER_SECONDS / peer)
        floor = min(map(_measure_min_time, floor_calls))
        yield Timing(scale, self._describe_input(self._spec, values), seconds, floor, peer, fastest)

    def _measure_time(self, spec: InputSpec, values: int) -> float:
        call = self._build(self._score, spec.generate_arrays(values))[0]
        _warm_up_call(call) if spec != self._spec else call()
        return _measure_min_time(call)

    def find_timing_discontinuities(self, low: int, high: int) -> Iterator[str]:
        """Yield a message for each disproportionate change in time between consecutive sizes.

        The number of input elements doubles from about `low` to `high`. If the ensemble size is a
        power of two, `high` is also timed with one more ensemble member.
        """
        spec = self._spec
        sizes = [high >> n for n in reversed(range((high // low).bit_length()))]
        configurations = [(spec, values) for values in sizes]
        if len(spec.get_shape(high)) > 1 and spec.size.bit_count() == 1:
            configurations.append((spec._replace(size=spec.size + 1), high))
        timed = [
            (self._measure_time(*configuration), configuration) for configuration in configurations
        ]

        def is_timing_discontinuity(first: float, second: float) -> bool:
            return not 1 / _CLIFF_FACTOR < second / first < _CLIFF_FACTOR * growth

        for (first, small), (second, large) in itertools.pairwise(timed):
            small_shape, large_shape = small[0].get_shape(small[1]), large[0].get_shape(large[1])
            growth = max(1, np.prod(large_shape) / np.prod(small_shape))
            if is_timing_discontinuity(first, second):  # Measure again to rule out noise.
                first = min(first, self._measure_time(*small))
                second = min(second, self._measure_time(*large))
            if is_timing_discontinuity(first, second):
                times = f"{report.format_duration(first)}, but {report.format_duration(second)}"
                description = ", ".join(self._describe_input(*small).values())
                yield f"{description}: {times} at {large_shape}"


def _run_trials(seed: int, only: re.Pattern[str]) -> Iterator[tuple[list[Timing], list]]:
    rng = np.random.default_rng(seed)
    pairs = [
        (name, interface)
        for name, score in SCORES.items()
        for interface in get_interfaces(name, score)
    ]
    sample = rng.choice([*FAMILY_SCORES], _FAMILIES_PER_RUN, replace=False)
    for index in rng.permutation(len(pairs)):
        name, interface = pairs[index]
        spec = draw_input_spec(rng, SCORES[name].input_type, is_quadratic=SCORES[name].is_quadratic)
        tiny, usual = draw_log_uniform(rng, 100, 30_000), draw_log_uniform(rng, 100_000, 1_000_000)
        is_selected = name in only.pattern or name in sample or name not in FAMILY_SCORES
        if not (is_selected and only.search(f"{name}: {interface}")):
            continue
        if SCORES[name].is_quadratic or interface.startswith(("table", "command")):
            usual //= 8
        # This score fits a kernel density estimate, whose bandwidth is 0 if the members are tied.
        if name.endswith("log_score, members"):
            spec = spec._replace(data="normal", dtype="float64")
        trial = _Trial(name, interface, spec)
        sizes = {"tiny": tiny, "probe": max(usual // 4, 30_000), "usual": usual}
        sizes["ten times"] = 10 * usual
        if interface.startswith("JAX"):  # JAX recompiles for each size.
            del sizes["probe"]
        timings = [timing for size in sizes.items() for timing in trial.measure_time_at_size(*size)]
        cliffs = (
            [*trial.find_timing_discontinuities(2000, usual)]
            if interface in ("NumPy", "PyTorch, gradients")
            else []
        )
        yield [timing for timing in timings if timing.scale != "probe"], cliffs


def _format_worst_timings(
    timings: list[Timing], key: Callable[[Timing], float] = lambda t: t.ratio
) -> str:
    lines = [timing.format_cells() for timing in sorted(timings, key=key)[:10]]
    return report.format_table(lines) if lines else ""


def _format_summary(timings: list[Timing]) -> str:
    """Return a table of the median speed-up, and the count below 2, by interface and input size."""
    lines = []
    for interface in sorted({timing.description["Through"] for timing in timings}):
        line = {"Through": interface}
        for scale in "tiny", "usual", "ten times":
            matching = [
                t for t in timings if (t.description["Through"], t.scale) == (interface, scale)
            ]
            ratios = [timing.ratio for timing in matching]
            under = f"{sum(ratio < 2 for ratio in ratios)} of {len(ratios)}"
            line[scale.capitalize()] = (
                f"{statistics.median(ratios):.1f}x ({under})" if matching else ""
            )
        lines.append(line)
    return report.format_table(lines)


def _format_tables(timings: list[Timing], cliffs: list[str]) -> str:
    large = [timing for timing in timings if timing.scale != "tiny"]
    eager = [
        t for t in large if not t.description["Through"].startswith(("table", "command", "JAX"))
    ]
    parts = {
        "The median ratio to the fastest peer, and how many are under 2x": _format_summary(timings),
        "The worst ratios, at usual and ten-times sizes": _format_worst_timings(large),
        "The same, without tables and JAX": _format_worst_timings(eager),
        "The worst at tiny sizes": _format_worst_timings([t for t in timings if t.scale == "tiny"]),
        "The worst against reading the input, at ten-times sizes": _format_worst_timings(
            [t for t in large if t.scale == "ten times"], lambda t: t.floor / t.seconds
        ),
        "Cliffs between neighbouring sizes": "".join(f"- {text}\n" for text in cliffs or ["None."]),
    }
    return "\n".join(f"{title}:\n\n{text}" for title, text in parts.items())


def measure_all_rows(seed: int | None = None, only: str = "") -> str:
    """Run random benchmarks, and return Markdown tables of the lowest speed-ups.

    `only` is a regular expression that selects among "<function>: <interface>". Each timing is
    printed as it completes.
    """
    seed = secrets.randbelow(10_000) if seed is None else seed
    print(f"Seed {seed}", flush=True)
    timings, cliffs = [], []
    # Other libraries divide by zero on constant data.
    with warnings.catch_warnings(action="ignore"):
        for trial_timings, trial_cliffs in _run_trials(seed, re.compile(only)):
            timings += trial_timings
            cliffs += trial_cliffs
            for timing in trial_timings:
                print(timing.scale, *timing.format_cells().values(), sep=" | ", flush=True)
    if not timings:
        raise SystemExit(f"nothing matches {only!r}")
    return f"Seed {seed}. {_format_tables(timings, cliffs)}"


def main() -> None:
    """Run the random benchmarks that match the command-line pattern, and print the results."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    parser.add_argument("only", nargs="?", default="", help='a regular expression: "wis: xarray"')
    parser.add_argument("--seed", type=int, help="by default, a new one")
    print(measure_all_rows(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()
