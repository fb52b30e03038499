"""The import rules between the top-level packages, which docs/architecture.md states."""

import ast
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

# What each package may import of these packages, and of torch.
MAY_IMPORT = {
    "scheduler": set(),
    "collectives": {"torch"},
    "model": {"torch", "collectives"},
    "ranks": {"torch", "scheduler", "collectives", "model"},
    "lockstep": {"torch", "scheduler", "collectives", "model", "ranks"},
}
CONTROLLED = {*MAY_IMPORT, "torch", "tests"}
PICKLING = {
    "pickle", "send_pyobj", "recv_pyobj", "all_gather_object", "gather_object",
    "broadcast_object_list", "scatter_object_list",
}  # fmt: skip


def nodes_of(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imported_by(node):
    """Return the packages that a statement imports, of which ours go by their folders' names."""
    if isinstance(node, ast.Import):
        modules = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        modules = [f"{node.module}.{alias.name}" for alias in node.names]
    else:
        return set()
    paths = [module.split(".") for module in modules]
    return {
        path[1] if path[0] == "lockstep" and path[1] in MAY_IMPORT else path[0] for path in paths
    }


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    forbidden = CONTROLLED - MAY_IMPORT[package] - {package}
    found = [f"{p}:{node.lineno}" for p, node in nodes_of(package) if imported_by(node) & forbidden]
    assert not found


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_nothing_is_pickled(package):
    found = [
        f"{path}:{node.lineno}"
        for path, node in nodes_of(package)
        if imported_by(node) & PICKLING or getattr(node, "attr", None) in PICKLING
    ]
    assert not found


def test_the_front_end_loads_no_model_code():
    code = """import sys
sys.modules["torch"] = None  # As the front end's entry point does. Importing it now raises.
import lockstep.frontend.main
print({"lockstep.model", "lockstep.collectives"} & set(sys.modules))"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=ROOT, timeout=100)
    assert done.stdout == b"set()\n", done.stderr
