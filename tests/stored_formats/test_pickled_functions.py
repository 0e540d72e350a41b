"""A checkpoint that holds a score function loads after the function has moved to another module."""

import pytest
from support.engines import run_python

FORMER_PATHS = [
    "calibration.bias.bias",
    "scores.crps_parts.crps_parts",
    "scores.focused_likelihoods.censored_log_score",
    "scores.intervals.interval_score",
    "scores.logarithmic.log_score",
    "scores.scale_invariant.scale_invariant_crps",
    "metrics.binned.binned_cdf",
    "metrics.bootstrap.paired_bootstrap_ci",
    "metrics.hpd.sample_hpd_level",
    "metrics.models.model_hpd_level",
    "metrics.pinball.pinball_loss",
    "metrics.pit.pit_cvm",
    "metrics.tarp.tarp_coverage",
    "metrics.wasserstein.wasserstein_gaussian_p2",
]


@pytest.mark.slow
def test_functions_unpickle_in_new_process():
    """Each pickle is a GLOBAL opcode, which is how `pickle.dumps` stores a function."""
    output = run_python(f"""
        import pickle
        for path in {FORMER_PATHS}:
            module, name = path.rsplit(".", 1)
            print(pickle.loads(f"cproperly.{{module}}\\n{{name}}\\n.".encode()).__name__)
    """)
    assert output.split() == [path.rsplit(".", 1)[1] for path in FORMER_PATHS]
