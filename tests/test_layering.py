import ast
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

OURS = {"scheduler", "collectives", "model", "ranks", "lockstep"}


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("scheduler", set()),
        ("collectives", {"torch"}),
        ("model", {"torch", "collectives"}),
        ("ranks", {"torch", "scheduler", "collectives", "model"}),
    ],
)
def test_a_package_imports_only_those_below_it(package, allowed):
    imported = set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    assert imported & (OURS | {"torch"}) <= allowed | {package}


def test_the_front_end_loads_no_model_code():
    code = "import sys, lockstep.frontend.main; print({'model', 'collectives'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=ROOT, timeout=100)
    assert done.stdout == b"set()\n", done.stderr
