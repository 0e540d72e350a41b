"""Running the commands on NetCDF files and Zarr stores."""

import contextlib
import io
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import xarray as xr
from dask.callbacks import Callback

from properly.cli import output
from properly.cli.progress import progress_bar
from properly.engines.cpu.threads import get_num_threads
from properly.grids.fields import Choices
from properly.grids.results import Grids
from properly.tables.options import Options, column_names

Paths = tuple[list[Path], list[Path]]
"""Of the forecasts, and of the observations."""

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def _locally() -> Iterator[None]:
    with progress_bar() as show:

        def after_task(_key: Any, _result: Any, _graph: Any, state: Any, _worker: Any) -> None:
            done = len(state["finished"])
            show(done, done + sum(len(state[kind]) for kind in ("ready", "waiting", "running")))

        threads = dask.config.set(scheduler="threads", num_workers=get_num_threads())
        with threads, Callback(posttask=after_task):
            yield


@contextlib.contextmanager
def _on_cluster(address: str) -> Iterator[None]:
    import distributed

    try:  # A Client that fails on its address hangs when it is collected.
        distributed.comm.addressing.get_address_host_port(address)
    except ValueError:
        raise ValueError(f"--scheduler {address} is not of the form tcp://HOST:PORT") from None

    def get(graph: Any, keys: Any, **_: Any) -> Any:
        futures = client.get(graph, keys, sync=False)
        if sys.stderr.isatty():
            with contextlib.redirect_stdout(sys.stderr):
                distributed.progress(futures, notebook=False)
        return client.gather(futures)

    client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    with client, dask.config.set(scheduler=get):
        try:
            yield
        except distributed.KilledWorker as error:
            raise OSError(
                f"the cluster's workers keep dying; give them more memory. {error}"
            ) from None


@contextlib.contextmanager
def _running(address: str | None) -> Iterator[None]:
    """Have dask compute here or on a cluster, and show its progress."""
    try:
        with _locally() if address is None else _on_cluster(address):
            yield
    except RuntimeError as error:  # What codecs raise.
        raise ValueError(f"a chunk cannot be read: {error}") from None


def _opened(given: Namespace, paths: Paths, choices: Choices) -> Grids:
    choices = choices._replace(
        area_weights=not given.no_area_weights, valid_range=not given.no_valid_range
    )
    return Grids(paths, choices, given.member_dim, given.variable or (), given.time_is)


def _as_netcdf(maps: xr.Dataset) -> bytes:
    """HDF5 crashes on a full disk, so it writes only to memory."""
    import h5netcdf  # type: ignore[import-untyped]

    with h5netcdf.File(buffer := io.BytesIO(), "w") as file:
        maps.dump_to_store(xr.backends.H5NetCDFStore(file, mode="w"))
    return buffer.getvalue()


def report(given: Namespace, options: Options, paths: Paths) -> list[str]:
    """Write the page on each variable, level and model, and return the notes."""
    from properly.reports.gridded import report_on_grids

    grids = _opened(given, paths, Choices(options))
    with _running(given.scheduler):
        reports = report_on_grids(grids, None if given.by is None else column_names(given.by))
    return output.deliver_report(reports, given.output, [*paths[0], *paths[1]])


def score(given: Namespace, options: Options, paths: Paths) -> list[str]:
    """Print or write the scores, and return the notes."""
    if options.joint and (given.rank_histogram or given.threshold is not None or options.coverage):
        raise ValueError("--joint gives no ranks, coverage or Brier score; run those apart")
    variogram = given.variogram_p is not None
    choices = Choices(options, given.threshold, given.rank_histogram, variogram=variogram)
    grids = _opened(given, paths, choices)
    by = None if given.per_case else column_names(given.by)
    inputs = [*paths[0], *paths[1]]

    def compute(lazy: list[xr.Dataset]) -> Any:
        with _running(given.scheduler):
            return dask.compute(*lazy)  # type: ignore[attr-defined,no-untyped-call]

    if given.format == "nc":
        output.save([_as_netcdf(grids.maps(by, compute))], given.output, inputs)
    else:
        output.deliver(grids.table(by, compute), given.format, given.output, inputs)
    return list(dict.fromkeys(grids.notes))
