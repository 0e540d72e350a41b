"""`properly report`, and its page in a browser."""

import os
import shutil
from pathlib import Path

import pytest
import xarray as xr
from playwright.sync_api import sync_playwright
from support.small_grid import analysis, forecast
from support.small_hub import season

pytestmark = pytest.mark.slow

NAMES = ["<script>document.title='run'</script>", r"$5 or $\bad{10}", "plain"]


@pytest.fixture
def visit():
    """Opens a file at a phone's width. Gives the page, and what went wrong or was fetched."""
    if (path := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=path).new_page(), []
        page.set_viewport_size({"width": 375, "height": 700})
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.on("request", lambda r: r.url.startswith(("file:", "data:")) or events.append(r.url))

        def visit(name):
            page.goto(Path(name).resolve().as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 375
            assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
            return page, events

        yield visit


def test_names_stay_text_and_the_leaderboard_sorts(properly, write, visit):
    assert properly.run("report", write("f.csv", season(models=NAMES).to_csv(index=False))) == 0
    page, events = visit("report.html")
    models = page.locator("section > .scroll tbody td:first-child")
    assert models.all_text_contents() == NAMES
    for expected in NAMES, NAMES[::-1]:
        page.get_by_role("button", name="overprediction").click()
        assert models.all_text_contents() == expected
    assert page.locator("h2 + .verdict").inner_text().startswith(f"{NAMES[0]} ranks first")
    assert (page.title(), page.locator("script").count(), events) == ("Forecast report", 1, [])


def test_the_national_flusight_season(properly, shared_data, tmp_path, visit):
    hub, path = shared_data / "flusight", tmp_path / "flu.html"
    files = hub / "us_national_2025-26_all_models.csv.gz", hub / "target-data/oracle-output.csv"
    assert properly.run("report", *files, "-o", path) == 0
    page, events = visit(path)
    assert (page.locator("details").count(), events) == (54, [])
    assert "no observation" in page.locator("body > .notes").inner_text()
    assert path.stat().st_size < 5e6


def test_seas5_is_about_a_kelvin_too_cold(properly, shared_data, tmp_path):
    files = (
        shared_data / f"seas5_era5/{n}.nc" for n in ("seas5_tas_forecast", "era5_tas_analysis")
    )
    assert properly.run("report", *files, "-o", tmp_path / "r.html") == 0
    assert "oo cold: by about 1.0 K" in properly.out


def test_each_level_of_a_grid_has_its_section(properly, write):
    levels = xr.DataArray([0, 9], {"level": [500, 850]})
    write("f.nc", bytes((forecast() + levels).rename("t").to_netcdf()))
    write("a.nc", bytes((analysis() + 0 * levels[::-1]).rename("t").to_netcdf()))
    assert properly.run("report", "f.nc", "a.nc", "--where=valid_time>2026-01-02") == 0
    low, high = properly.out.split("t, level ")[1:]
    assert ("too high" in low or "too warm" in low, "too high" in high or "too warm" in high) == (
        False,
        True,
    )


def test_all_output_types_and_a_bad_ending(properly, shared_data, write):
    files = [
        shared_data / "hubexamples" / n
        for n in ("forecast_outputs.csv", "forecast_oracle_output.csv.gz")
    ]
    assert properly.run("report", *files) == 0
    assert properly.out.count("ranks first") == 6
    assert "must end in .html" in properly.refused("report", *files, "-o", write("r.csv", ""))
