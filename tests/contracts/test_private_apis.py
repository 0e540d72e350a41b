"""Each dependency's private API is used by one source module only."""

import ast
import re
from pathlib import Path

import pytest

import properly

SOURCE_DIRECTORY = Path(properly.__file__).parent
ALLOWED_MODULES = {
    "arrays/torch_compat.py",
    "arrays/jax_compat.py",
    "forecasts/distributions/adapters/scipy_compat.py",
    "engines/cpu/numba_compat.py",  # Subclasses Numba's function cache.
    "torchmetrics/stateful.py",  # Subclasses `torchmetrics.Metric`.
}
DEPENDENCY_NAMES = {"jax", "jnp", "np", "numba", "pd", "pl", "stats", "sys", "torch", "xp", "xr"}
# The documented attributes of named tuples and enums, which are public despite the underscore.
PUBLIC_NAMES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_value_"}


def is_private(name):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", name)) and name not in PUBLIC_NAMES


def get_root_name(node):
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def find_definitions(tree):
    """Yield the names of functions, classes, variables and attributes assigned on `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def find_private_uses(tree, defined_names):
    """Yield the private names in `tree` that come from a dependency or are not `defined_names`."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for alias in aliases:
                    parts = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                    if parts[0] != "properly":
                        yield from filter(is_private, parts)
            case ast.Attribute(owner, name) | ast.Call(
                ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(name)), *_]
            ):
                is_external = get_root_name(owner) in DEPENDENCY_NAMES or name not in defined_names
                if is_private(name) and is_external:
                    yield name
            case ast.Constant(str(text)) if re.fullmatch(r"(jax|numba|scipy|torch)\.\S+", text):
                yield from filter(is_private, text.split("."))


def test_only_allowed_modules_use_private_dependency_apis():
    trees = {
        path.relative_to(SOURCE_DIRECTORY).as_posix(): ast.parse(path.read_text("utf-8"))
        for path in SOURCE_DIRECTORY.rglob("*.py")
    }
    assert trees.keys() >= ALLOWED_MODULES
    defined_names = {name for tree in trees.values() for name in find_definitions(tree)}
    uses = {
        (module, name)
        for module in trees.keys() - ALLOWED_MODULES
        for name in find_private_uses(trees[module], defined_names)
    }
    assert uses == set()


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("torch._defined.function()", ["_defined"]),
        ("sys.modules['torch']._defined", ["_defined"]),
        ("tensor._is_zerotensor()", ["_is_zerotensor"]),
        ("hasattr(variable, '_dist')", ["_dist"]),
        ("import torch._dynamo", ["_dynamo"]),
        ("from jax._src.core import _trace", ["_src", "_trace"]),
        ("sys.modules.get('jax._src.core')", ["_src"]),
        ("forecast._defined, row._replace(), array.__dlpack__", []),
    ],
)
def test_private_uses_are_detected(source, expected):
    assert list(find_private_uses(ast.parse(source), {"_defined"})) == expected
