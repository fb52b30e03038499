"""The policy-gradient example, on real weights."""

import sys

import pytest

from tests.support.processes import Command

pytestmark = pytest.mark.slow


def test_the_reward_rises_and_runs_on_one_and_two_ranks_are_equal():
    def run(ranks):
        command = [sys.executable, "examples/policy_gradient.py", "--steps", 5, "--ranks", ranks]
        with Command(command) as example:
            assert example.finish() == 0
            return example.output.splitlines()

    *steps, _ = lines = run(2)
    first, *_, last = (float(line.split()[-1]) for line in steps)
    assert last > first + 0.2
    assert run(1) == lines
