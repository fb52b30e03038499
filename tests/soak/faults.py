"""Real faults of every kind, at random moments, on idle and on busy servers."""

import random
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial

from tqdm import trange

from tests.support.faults import FAULTS, OPTIONS, expect_loud_end
from tests.support.hosts import ADDRESSES, two_hosts
from tests.support.processes import Server

TIMEOUT = 2
CUT = "link cut"


def real_faults(model, count, seed):
    """Cause `count` faults, each on a new server, and return the worst times for each kind."""
    rng, kinds, times = random.Random(seed), [*FAULTS, CUT], defaultdict(list)
    for number in trange(count):
        kind = kinds[number % len(kinds)]
        try:
            times[kind].append(_run_one_fault(model, kind, rng))
        except BaseException as error:
            error.add_note(f"In fault {number} ({kind}) of seed {seed}")
            raise
    return {
        kind: "{} times; at worst {:.2f} s to the error, {:.2f} s to the last exit".format(
            len(pairs), *map(max, zip(*pairs, strict=True))
        )
        for kind, pairs in times.items()
    }


def _run_one_fault(model, kind, rng):
    options, others, rank = OPTIONS, [], rng.randrange(2)
    with ExitStack() as stack:
        if kind == CUT:
            hosts = stack.enter_context(two_hosts())
            options += f" --nnodes 2 --master-addr {ADDRESSES[0]}"
            others.append(Server(model, f"{options} --node-rank 1", python=hosts.python(1)))
            stack.push(others[0])
            server = stack.enter_context(Server(model, options, python=hosts.python(0)))
            make_fault, cause = hosts.cut, "rank 1 was cut off"
        else:
            server = stack.enter_context(
                Server(model, options + rng.choice(["", " --no-shared-memory"]))
            )
            make_fault, cause = partial(FAULTS[kind][0], server, rank), FAULTS[kind][1].format(rank)
        time.sleep(rng.random() * 0.3)
        busy, delay = rng.random() < 0.75, rng.random() * 0.5
        return expect_loud_end(server, make_fault, cause, TIMEOUT, others, busy, delay)
