"""The policy-gradient example, on real weights."""

import sys

import pytest

from tests.support.processes import Command

pytestmark = pytest.mark.slow


def test_the_reward_rises_and_runs_on_one_and_two_ranks_are_equal():
    def run(ranks, steps):
        command = [sys.executable, "examples/policy_gradient.py"]
        command += ["--steps", steps, "--ranks", ranks]
        with Command(command) as example:
            assert example.finish() == 0
            return example.output.splitlines()

    lines = run(1, 4)
    first, *_, last = (float(line.split()[-1]) for line in lines)
    assert last > first + 0.2
    assert run(2, 2) == lines[:2] and lines[0].split()[3] != lines[1].split()[3]
