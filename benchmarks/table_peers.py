"""Baselines for `properly score`. Run as `table_peers.py FUNCTION FORECASTS OBSERVATIONS`."""

import sys
from pathlib import Path

KEYS = ["reference_date", "target", "horizon", "target_end_date", "location"]


def read_files(directory: Path, truth: Path) -> None:
    """Import Polars and read the files, without scoring them."""
    import polars as pl

    for path in [*directory.glob("*/*"), truth]:
        pl.read_parquet(path) if path.suffix == ".parquet" else pl.read_csv(
            path, infer_schema=False
        )


def read_and_group_files(directory: Path, _: Path) -> None:
    """Read the CSV files in `directory` and group their rows by `KEYS`, without scoring them.

    Processing 16 files at a time is fast and bounds the memory use.
    """
    import polars as pl

    paths = sorted(directory.glob("*/*"))
    types = {"horizon": pl.Int64, "output_type_id": pl.Float64, "value": pl.Float64}
    for first in range(0, len(paths), 16):
        scans = (
            pl.scan_csv(p, infer_schema=False, schema_overrides=types) for p in paths[first:][:16]
        )
        pl.collect_all(
            scan.group_by(*KEYS, "output_type").agg("output_type_id", "value") for scan in scans
        )


def score_with_pandas(directory: Path, truth: Path) -> None:
    """Print each model's mean weighted interval score, computed with pandas and scoringrules.

    Each file in `directory` must be sorted by forecast, then by quantile level. `truth` is the CSV
    file of observations.
    """
    import pandas as pd
    import scoringrules

    def read_table(path: Path) -> pd.DataFrame:
        return pd.read_csv(path, engine="pyarrow", dtype_backend="pyarrow")

    observed, parts = read_table(truth), []
    for path in sorted(directory.glob("*/*")):
        rows = read_table(path)
        levels = rows.output_type_id.unique().to_numpy(float)
        cases = rows[:: len(levels)].merge(observed, on=["target_end_date", "location"], how="left")
        values = rows.value.to_numpy(float).reshape(-1, len(levels))
        wis = scoringrules.crps_quantile(cases.oracle_value.to_numpy(float), values, levels)
        parts.append((path.parent.name, wis.sum(), len(wis)))
    totals = pd.DataFrame(parts, columns=["model", "wis", "n"]).groupby("model").sum()
    print((totals.wis / totals.n).rename("wis").to_csv())


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
