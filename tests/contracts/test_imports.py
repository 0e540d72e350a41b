"""Tests for import cycles, and for the names that `properly` imports on first access."""

import graphlib

import grimp

import properly as pr


def test_import_graph_is_acyclic_except_for_forecast_constructor():
    """Unlike import-linter's layer check, this finds cycles among the modules of one layer.

    Function-level imports are included. The two imports in `Forecast.__new__` are exempt.
    """
    graph = grimp.build_graph("properly", exclude_type_checking_imports=True, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert imports["properly.scores.crps"]
    imports["properly.forecasts.base"] -= {
        "properly.labelled.forecast",
        "properly.labelled.indexed",
    }
    graphlib.TopologicalSorter(imports).prepare()  # Raises a CycleError that lists the cycle.


def test_lazy_exports_are_public_and_resolve():
    assert {name for names in pr._LAZY_EXPORTS.values() for name in names} <= set(pr.__all__)
    for name in pr.__all__:
        assert getattr(pr, name).__name__ == name
