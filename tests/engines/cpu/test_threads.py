"""Kernels are safe under concurrent calls, forks, interpreter exit and Ctrl-C."""

import os
import signal
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.engines import read_output, run_python, start_python

import properly as pr
from properly.engines.cpu import launch_cache
from properly.engines.cpu.threads import run_tasks

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
SCRIPT_HEADER = """
        x = np.random.default_rng(0).standard_normal((40_000, 11))
        compute_score = lambda x: pr.crps(pr.Ensemble(x, axis=1), x[:, 0] + 1).sum()
"""


def test_concurrent_calls_match_serial_results(set_threads):
    set_threads(3)
    inputs = [np.random.default_rng(size).random((30_000, size)) for size in (3, 11, 21, 70)] * 8

    def compute_score(x):
        return pr.crps(pr.Ensemble(x, axis=1), 0.5)

    with ThreadPoolExecutor(16) as callers:
        scores = list(callers.map(compute_score, inputs))
    np.testing.assert_array_equal(scores, [compute_score(x) for x in inputs])


@pytest.mark.parametrize("count", [1, 3])
def test_kernel_runs_on_configured_thread_count(count, set_threads, monkeypatch):
    thread_ids, barrier, get_kernel = (
        set(),
        threading.Barrier(count, timeout=60),
        launch_cache.get_kernel,
    )

    def wait_and_get_kernel(plan):
        if threading.get_ident() not in thread_ids:
            thread_ids.add(threading.get_ident())
            barrier.wait()
        return get_kernel(plan)

    monkeypatch.setattr(launch_cache, "get_kernel", wait_and_get_kernel)
    set_threads(count)
    pr.crps(pr.Ensemble(np.ones((200_000, 11)), axis=1), np.ones(200_000))
    assert len(thread_ids) == count


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs CPU affinity")
@pytest.mark.parametrize(
    ("setting", "expected"), [("", 6), ("2", 2), ("4,2", 4), ("64", 6), ("0", 6), ("x", 6)]
)
def test_default_thread_count_follows_affinity_and_omp_num_threads(setting, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert pr.get_num_threads() == expected


def test_results_are_collected_in_order():
    later_task_started, collected = threading.Event(), []

    def run_task(index):
        assert index or later_task_started.wait(60)
        if index == 2:
            later_task_started.set()
        return index

    run_tasks(run_task, 20, 2, collected.append)
    assert collected == list(range(20))


def test_worker_exception_propagates_to_caller():
    failed = threading.Event()

    def run_task(_):
        if threading.current_thread() is threading.main_thread():
            assert failed.wait(60)
        else:
            failed.set()
            raise MemoryError

    with pytest.raises(MemoryError):
        run_tasks(run_task, 20, 2)


@posix_only
@pytest.mark.parametrize("warm_up", ["compute_score(x)", "import logging"])
@pytest.mark.slow
def test_fork_during_compilation_does_not_deadlock(warm_up, tmp_path):
    code = f"""{SCRIPT_HEADER}
        import multiprocessing, threading, time
        pr.set_num_threads(2)
        {warm_up}
        with pr.use_engine("reference"):
            expected = compute_score(x[:, :5])
        threading.Thread(target=compute_score, args=[x[:, :7]]).start()
        time.sleep(0.05)
        def check_score():
            assert np.isclose(compute_score(x[:, :5]), expected)
        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=check_score, daemon=True) for _ in range(3)]
        for worker in workers: worker.start()
        for worker in workers: worker.join(100)
        print([worker.exitcode for worker in workers])
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "[0, 0, 0]"


@pytest.mark.slow
def test_multithreaded_spawned_workers_share_disk_cache(tmp_path):
    (tmp_path / "job.py").write_text(
        textwrap.dedent("""
            from concurrent.futures import ThreadPoolExecutor
            import numpy as np, properly as pr

            def compute_mean(size):
                x = np.tile(np.arange(size, dtype=float), (20_000, 1))
                return round(3 * float(pr.crps(pr.Ensemble(x, axis=1), x[:, 0] - 1).mean()), 9)

            def compute_means(sizes):
                with ThreadPoolExecutor(8) as callers:
                    return list(callers.map(compute_mean, sizes))
        """)
    )
    code = f"""
        import multiprocessing, sys
        sys.path.append({str(tmp_path)!r})
        import job
        with multiprocessing.get_context("spawn").Pool(3) as pool:
            print(pool.map(job.compute_means, [[2, 3, 4] * 4] * 3, 1))
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path / "cache") == str([[3.0, 4.0, 5.0] * 4] * 3)
    assert len(list(tmp_path.glob("cache/*/*.object"))) == 3


@posix_only
def test_score_table_raises_instead_of_deadlocking_after_fork():
    code = """
        import os, signal, polars as pl
        table = pl.DataFrame({"day": [1, 2], "q50": 4, "y": 4})
        pr.score_table(table)
        if not os.fork():
            signal.alarm(60)
            try:
                pr.score_table(table)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert 'get_context("spawn")' in run_python(code)


def test_kernel_compiles_and_runs_in_atexit_handler():
    code = f"""{SCRIPT_HEADER}
        import atexit
        pr.set_num_threads(2)
        compute_score(x)
        with pr.use_engine("reference"):
            expected = compute_score(x[:, :5])
        atexit.register(lambda: print(np.isclose(compute_score(x[:, :5]), expected)))
    """
    assert run_python(code) == "True"


@posix_only
@pytest.mark.slow
def test_sigint_interrupts_kernel_and_subsequent_calls_succeed():
    process = start_python(f"""{SCRIPT_HEADER}
        import signal
        from properly.engines.cpu import launch_cache
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pr.set_num_threads(2)
        expected, kernels, get_kernel = compute_score(x), [], launch_cache.get_kernel
        def record_kernel(plan):
            kernels.append(get_kernel(plan))
            if len(kernels) == 3: print("running", flush=True)
            return kernels[-1]
        launch_cache.get_kernel = record_kernel
        huge_view = np.lib.stride_tricks.sliding_window_view(np.arange(2e7), 10_000)
        try:
            pr.crps(pr.Ensemble(huge_view, axis=1), 0.0)
        except KeyboardInterrupt:
            print(len(kernels) < 10_000, compute_score(x) == expected)
    """)
    assert process.stdout.readline() == "running\n"
    process.send_signal(signal.SIGINT)
    assert read_output(process) == "True True"


@posix_only
@pytest.mark.slow
def test_sigint_during_compilation_raises_keyboard_interrupt(tmp_path):
    code = f"""{SCRIPT_HEADER}
        import os, signal, time
        from llvmlite.binding import ExecutionEngine
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pr.set_num_threads(1)
        original = ExecutionEngine._find_module_ptr  # LLVM calls this during compilation.
        def send_interrupt(*arguments):
            ExecutionEngine._find_module_ptr = original
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.05)
            return original(*arguments)
        ExecutionEngine._find_module_ptr = send_interrupt
        try:
            compute_score(x)
        except KeyboardInterrupt:
            with pr.use_engine("reference"):
                expected = compute_score(x)
            print(np.isclose(compute_score(x), expected))
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "True"
