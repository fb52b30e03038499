"""A pytest plugin that writes down each case's outcome at once, so that a killed run keeps it.

The file has a line of JSON for each outcome, and a case's last line counts. Cases that have passed
in the file are not run again.
"""

import json
from pathlib import Path

import pytest

PASSED, FAILED, SKIPPED, NOT_RUN = "passed", "failed", "skipped", "not run"


def read_outcomes(path):
    """Return each case's outcome and the reason for it, by its id."""
    # What follows the last newline is a line that was cut off, or is still being written.
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {case: (outcome, reason) for case, outcome, reason in map(json.loads, lines)}


def pytest_addoption(parser):
    parser.addoption("--outcomes", type=Path, help="the file of outcomes to continue")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(Recorder(config.getoption("outcomes"), writes=not is_worker))


class Recorder:
    """Under xdist only the controller writes. It hears of everything that the workers do."""

    def __init__(self, path, writes):
        self._path, self._writes = path, writes
        self._earlier = read_outcomes(path)

    def _write(self, case, outcome, reason=""):
        if self._writes:
            with self._path.open("a") as file:
                file.write(json.dumps([case, outcome, reason]) + "\n")

    def _expect(self, cases):
        for case in cases:
            if case not in self._earlier:
                self._earlier[case] = NOT_RUN, ""
                self._write(case, NOT_RUN)

    def pytest_collection_modifyitems(self, items):
        passed = {case for case, (outcome, _) in self._earlier.items() if outcome == PASSED}
        items[:] = [item for item in items if item.nodeid not in passed]

    def pytest_collection_finish(self, session):
        self._expect(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self._expect(ids)

    def pytest_runtest_logreport(self, report):
        if report.skipped:
            self._write(report.nodeid, SKIPPED, report.longrepr[2].removeprefix("Skipped: "))
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            self._write(report.nodeid, FAILED, crash.message if crash else report.longreprtext)
        elif report.when == "call":
            self._write(report.nodeid, PASSED)
