"""Score three simulated temperature ensembles, of which only the first is calibrated."""

import time

import numpy as np

import properly as pr

CASES, MEMBERS = 200_000, 51

rng = np.random.default_rng(0)
expected = 288 + 8 * rng.standard_normal(CASES, np.float32)
observed = expected + 2 * rng.standard_normal(CASES, np.float32)
noise = rng.standard_normal((MEMBERS, CASES), np.float32)
forecasts = {
    "calibrated": pr.Ensemble(expected + 2 * noise, axis=0),
    "too narrow": pr.Ensemble(expected + 0.5 * noise, axis=0),
    "2 K too warm": pr.Ensemble(expected + 2 + 2 * noise, axis=0),
}

pr.crps(forecasts["calibrated"], observed)  # The first large call compiles or loads a kernel.
print(f"Fair CRPS of {CASES:,} cases with {MEMBERS} members (lower is better)\n")
for name, forecast in forecasts.items():
    start = time.perf_counter()
    scores = pr.crps(forecast, observed)
    milliseconds = 1000 * (time.perf_counter() - start)
    print(f"  {name:<13} {scores.mean():.3f} K   in {milliseconds:.1f} ms")
print(f"\nIn theory the calibrated one scores 2 / sqrt(pi) = {2 / np.sqrt(np.pi):.3f} K.")
