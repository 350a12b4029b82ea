"""Imports point one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

from samples import run_python

import gradsan

PACKAGE = Path(gradsan.__file__).parent
LAYERS = [
    {"_native", "version", "text", "compat"},
    {"names"},
    {"arrays"},
    {"backends"},
    {"stats", "distributed", "norms", "ops"},
    {"diagnose", "migrations"},
    {"guarding"},
    {"integrations"},
    {"protection"},
    {""},  # the package itself
    {"cli", "__main__"},
]
MODULES = {
    ".".join(("gradsan", *path.relative_to(PACKAGE).with_suffix("").parts)).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py*")
    if path.suffix in (".py", ".pyi")
}


def imported_by(module):
    """When it runs, inside its functions too."""
    statements = ast.parse(MODULES[module].read_text(encoding="utf-8")).body
    running = [part for part in statements if not ast.unparse(part).startswith("if TYPE_CHECKING:")]
    found = set()
    for node in (node for part in running for node in ast.walk(part)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{module} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            found |= {member if member in MODULES else node.module for member in members}
    return found & MODULES.keys()


def layer_of(module):
    part = "".join(module.split(".")[1:2])
    return next(number for number, parts in enumerate(LAYERS) if part in parts)


def test_no_module_imports_from_a_layer_above_it():
    pairs = [(module, other) for module in MODULES for other in imported_by(module)]
    assert ("gradsan.ops", "gradsan._native") in pairs
    assert [(module, other) for module, other in pairs if layer_of(other) > layer_of(module)] == []


def test_no_modules_import_each_other():
    order = graphlib.TopologicalSorter({module: imported_by(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def test_every_public_name_is_listed_before_it_is_imported_and_then_is_its_modules_own():
    script = """
import sys, gradsan
assert "gradsan.guarding" not in sys.modules and set(gradsan.__all__) <= set(dir(gradsan))
from gradsan import *
assert guard is sys.modules["gradsan.guarding"].guard and callable(summary) and not hasattr(gradsan, "gaurd")
"""
    run_python(script)
