"""A pytest plugin that leaves out the cases that this machine cannot run, and says so in one line.

Skips would do the same, but hundreds of expected ones would hide a skip that matters.
"""

from collections import Counter

import pytest

LEFT_OUT = pytest.StashKey[Counter]()


def needs(what, available):
    """Mark a test, a module or a parameter as needing something, such as "a GPU"."""
    return pytest.mark.needs(what, bool(available))


def quick_if(condition, *values):
    """Return a test's parameters, which are left out of `make test` unless `condition`."""
    return pytest.param(*values, marks=() if condition else pytest.mark.slow)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(what, available): not collected unless available")
    config.stash[LEFT_OUT] = Counter()


@pytest.hookimpl(trylast=True)  # After -m and -k, so that only wanted cases are counted.
def pytest_collection_modifyitems(config, items):
    kept = []
    for item in items:
        missing = [mark.args[0] for mark in item.iter_markers("needs") if not mark.args[1]]
        if missing:
            config.stash[LEFT_OUT][missing[0]] += 1
        else:
            kept.append(item)
    items[:] = kept
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = dict(config.stash[LEFT_OUT])


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, and all of them collect the same."""
    node.config.stash[LEFT_OUT] |= Counter(getattr(node, "workeroutput", {}).get("left_out"))


def pytest_terminal_summary(terminalreporter, config):
    if left_out := config.stash[LEFT_OUT]:
        parts = (f"{what} ({count})" for what, count in left_out.most_common())
        terminalreporter.write_line(f"Cases not collected, because they need: {'; '.join(parts)}.")
