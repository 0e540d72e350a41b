import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "support.distributed_metrics", str(rank), store],
            cwd=Path(__file__).parents[1],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
        )
        for rank in range(3)
    ]
    try:
        outputs = [process.communicate(timeout=180)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mean", 2),
        ("sum", 8),
        ("none", [1, 1, 1, 5]),
        ("mean again", 3),
        ("sum again", 15),
        ("none again", [1, 1, 1, 5, 7]),
        ("mixed types", [1, 1, 1, 5]),
        ("first is empty", [4]),
        ("all are empty", []),
        ("collection", 8),
        ("step", 2),
        ("after step", 2),
        ("synced", 2),
        ("omit", 2),
        ("quantile error", 0.25),
        ("marginal error", 0.125),
        ("compensated", 2**24 + 3),
    ],
)
@pytest.mark.slow
def test_all_ranks_agree_with_uneven_and_empty_shards(rank_results, name, expected):
    assert [rank[name] for rank in rank_results] == [expected] * 3


def test_syncing_can_be_disabled(rank_results):
    assert [rank["local"] for rank in rank_results] == [0, 1, 2]


def test_every_rank_reports_global_left_out_count(rank_results):
    for rank in rank_results:
        (warning,) = rank["warning"]
        assert "1 of 3" in warning


def test_draws_differ_between_ranks(rank_results):
    assert len({rank["draws"] for rank in rank_results}) == 3
