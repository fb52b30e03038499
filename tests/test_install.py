"""Each way to install Lockstep adds the one name `lockstep` to a user's imports.

The compiler is switched off here, since `make setup` has built the extensions already.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.slow

FOLDERS = ("collectives", "model", "ranks", "scheduler")
# The user's `model` is a folder without __init__.py, which any installed package would hide.
PROGRAM = """
import importlib.util, model.net, lockstep.launch.rank_main, lockstep.model
assert not any(map(importlib.util.find_spec, ["collectives", "ranks", "scheduler", "tests"]))
print(model.net.WHOSE, lockstep.model.__file__)
"""


def run(*command, cwd=None, **variables):
    env = os.environ | {"CC": "false", "CXX": "false"} | variables
    words = list(map(str, command))
    done = subprocess.run(words, cwd=cwd, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """What pip is given for each way, all made from a copy of the working tree."""
    clone, dist = (tmp_path_factory.mktemp(name) for name in ("clone", "dist"))
    for name in ("lockstep", "tests", *FOLDERS):
        built = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / name, clone / name, ignore=built)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, clone)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"
    for words in ("init", "add .", "commit -m all"):
        run(*git, *words.split(), cwd=clone)
    script = f"import setuptools.build_meta as b; b.build_sdist('{dist}'); b.build_wheel('{dist}')"
    run(sys.executable, "-c", script, cwd=clone)
    (sdist,), (wheel,) = dist.glob("*.tar.gz"), dist.glob("*.whl")
    return {
        "wheel": [wheel],
        "sdist": [sdist],
        "git": [f"git+{clone.as_uri()}"],
        "editable": ["--editable", clone],
    }


def test_the_sdist_has_every_file_that_the_compiler_needs(sources):
    with tarfile.open(sources["sdist"][0]) as archive:
        names = {Path(*Path(name).parts[1:]) for name in archive.getnames()}
    native = [
        path
        for ending in ("h", "cpp")
        for name in FOLDERS
        for path in ROOT.glob(f"{name}/**/*.{ending}")
    ]
    assert native and {path.relative_to(ROOT) for path in native} <= names


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
def test_an_install_adds_one_name(sources, way, tmp_path):
    venv, project, other = (tmp_path / name for name in ("venv", "project", "other"))
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    # A path in such a file gives the libraries, but not our own editable install among them.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    options = "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile"
    run(python := venv / "bin/python", "-m", "pip", "install", *options, *sources[way], cwd=venv)

    (project / "model").mkdir(parents=True)
    (project / "model/net.py").write_text("WHOSE = 'mine'")
    whose, path = run(python, "-c", PROGRAM, cwd=project).split()
    assert whose == "mine" and not Path(path).is_relative_to(ROOT / "model")
    other.mkdir()
    for name in FOLDERS:
        (other / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    assert run(venv / "bin/lockstep", "--version", PYTHONPATH=str(other)).startswith("lockstep ")
