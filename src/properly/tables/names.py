"""What column names mean. Users' names are lower case here, so ours are upper case."""

import re
from collections.abc import Iterable, Mapping, Sequence

FILE, ROW, STEP, START, LENGTH, FAULT = "FILE", "ROW", "STEP", "START", "LENGTH", "FAULT"
ID, VALUE, OBSERVED, LABEL, LEFT_OUT = "ID", "VALUE", "OBSERVED", "LABEL", "LEFT_OUT"
OBSERVED_BITS = "OBSERVED_BITS"
"""The width of the float dtype in which the source stores an observation."""
TASK, CROSSED, GAPS, COMPONENTS, SIZE = "TASK", "CROSSED", "GAPS", "COMPONENTS", "SIZE"
TIED = "TIED"
"""Marks samples with too little spread for a density."""
GROUP, RIVAL, SCORE = "GROUP", "RIVAL", "SCORE"
DIAGNOSIS = ("PIT", "OUTCOME", "ERROR", "CENTRE", "SPREAD")
GRAIN = "GRAIN"
"""A forecast's number of draws or categories."""
MODEL, TYPE = "model", "output_type"

SCORES = (
    "WIS",
    "CRPS",
    "ENERGY_SCORE",
    "VARIOGRAM_SCORE",
    "OVERPREDICTION",
    "UNDERPREDICTION",
    "DISPERSION",
    "BIAS",
    "AE_MEDIAN",
    "COVERAGE",
    "DAWID_SEBASTIANI",
    "LOG_SCORE",
    "RPS",
    "BRIER",
    "SE_MEAN",
    "AE_POINT",
    "SE_POINT",
)
"""In the order in which they are shown."""
PARTS = ("OVERPREDICTION", "UNDERPREDICTION", "DISPERSION")

MODELS = (MODEL, "model_id", "model_name")
OUTCOMES = ("observed", "oracle_value", "observation", "true_value", "truth", "actual", "obs", "y")
TARGETS = ("target", "target_type", "target_variable", "target_name", "variable")
SERIES = ("unique_id", "item_id", "series_id", "series", "id")
PLACES = ("location", "location_name", "country", "region", "state", "station", "site", "fips")
TARGET_DATES = ("target_end_date", "target_date", "valid_time")
VALID_DATES = (*TARGET_DATES, "date", "ds", "timestamp", "time")
ORIGINS = ("reference_date", "forecast_date", "origin_date", "cutoff", "init_time", "init")
HORIZONS = ("horizon", "lead", "lead_time", "step")

_TIME_LIKE = re.compile(r"(date|time|stamp|day|week|month|period)(_|$)")
_ROW_NUMBERS = re.compile(r"(unnamed_\d+|index_level_\d+)?")


def plain(name: str) -> str:
    """Return a name in lower case, with one underscore for each run of other characters.

    No such name can be taken for a pattern or a wildcard by Polars.
    """
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def holds_dates(name: str) -> bool:
    """Whether a column's name says that it holds dates or times."""
    return name in (*VALID_DATES, *ORIGINS) or bool(_TIME_LIKE.search(name))


def first_of(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    """Return the first of the wanted names that is present."""
    present = set(names)
    return next((name for name in wanted if name in present), None)


def usable(header: Sequence[str], renames: Mapping[str, str], ignored: Iterable[str]) -> list[str]:
    """Return each column's plain name, or "" if it is ignored or only numbers the rows."""
    ours = {plain(theirs): plain(name) for name, theirs in renames.items()}
    names, unwanted = [plain(name) for name in header], set(map(plain, ignored))
    names = ["" if name in unwanted or _ROW_NUMBERS.fullmatch(name) else name for name in names]
    taken = {ours[name] for name in names if name in ours}
    return [ours.get(name, f"{name}_original" if name in taken else name) for name in names]
