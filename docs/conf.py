"""The site that `make docs` builds from these pages and the docstrings."""

import inspect
from typing import Any

from sphinx.application import Sphinx
from sphinx.util.inspect import stringify_signature

import properly
from properly.forecasts.base import Forecast

project = html_title = "properly"
release = properly.__version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx-mathjax-offline",
]
templates_path = ["_templates"]
myst_heading_anchors = 3

default_role = "py:obj"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autosummary_imported_members = True
napoleon_use_ivar = True
napoleon_use_param = napoleon_use_rtype = False
toc_object_entries = False

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_copyright = html_copy_source = False

_FORECAST_API = {"shape", "quantile", "cdf", "log_density", "sample"}
_UNSUPPORTED_METHODS = Forecast.cdf, Forecast.log_density, Forecast.sample


def _should_skip_member(app: Sphinx, _what: str, name: str, member: object, *_: Any) -> bool | None:
    """Hide the interface between forecasts and scores, and inherited methods that only raise."""
    cls = getattr(properly, app.env.current_document.autodoc_class, None)
    if inspect.isclass(cls) and issubclass(cls, Forecast):
        return name not in _FORECAST_API or any(member is m for m in _UNSUPPORTED_METHODS)
    return name == "extra_repr" or None


def _format_signature(
    _app: Sphinx, _what: str, _name: str, member: Any, *_: Any
) -> tuple[str, None] | None:
    """Show the signature of a forecast's `__init__`, not that of the shared `Forecast.__new__`."""
    if not (inspect.isclass(member) and issubclass(member, Forecast)):
        return None
    signature = inspect.signature(member.__init__)
    signature = signature.replace(parameters=[*signature.parameters.values()][1:])
    return stringify_signature(signature, show_annotation=False), None


def _drop_field_aliases(
    _app: Sphinx, _what: str, _name: str, _member: Any, _: Any, lines: list[str]
) -> None:
    """Drop the docstring that Python gives each field of a named tuple."""
    lines[:] = [line for line in lines if not line.startswith("Alias for field number")]


def _redirect_links(_app: Sphinx, _docname: str, source: list[str]) -> None:
    """Point links to the benchmark results at the page that includes them."""
    source[0] = source[0].replace("](../benchmarks/results/README.md", "](benchmarks.md")


def setup(app: Sphinx) -> None:
    """Register the event handlers."""
    app.connect("source-read", _redirect_links)
    app.connect("autodoc-skip-member", _should_skip_member)
    app.connect("autodoc-process-docstring", _drop_field_aliases)
    app.connect("autodoc-process-signature", _format_signature)
