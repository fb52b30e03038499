"""One seeded schedule of the real loop, scheduler, step and cross-check, and what must hold of it.

To replay a failure: python -m tests.simulation.schedule SEED
"""

import random
import sys
from collections import Counter, defaultdict
from functools import partial

import torch

from lockstep.collectives.group import Group
from lockstep.ranks.crosscheck.drills import Drills
from lockstep.ranks.engine import Engine
from lockstep.ranks.leader.loop import Leader
from lockstep.ranks.leader.protocol import Abort, Shutdown, StepUpdate, Submit
from lockstep.ranks.options import Drill
from lockstep.ranks.runner.model_runner import ModelRunner
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import HEADER_BYTES, FlightRecorder
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import ErrorCode, Request, SamplingParams, Tenancy
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.speculation.ngram import NgramProposer
from tests.simulation.model import VOCAB, WORDS, Model, true_answer
from tests.simulation.network import InMemory, Network

LENGTH = 20
SAMPLINGS = [
    SamplingParams(),
    SamplingParams(),
    SamplingParams(0.5, seed=1),
    SamplingParams(logprobs=1),
    SamplingParams(allowed_token_ids=WORDS, bad_words=[[WORDS[0], 1]]),
]


class Clients:
    """Stands in for the channel to the front end, and checks all that rank 0 sends."""

    def __init__(self, rng, num_groups):
        self._rng = rng
        stem = rng.choices(WORDS, k=8)
        count = rng.randint(2, 7) + min(num_groups - 1, 8)
        self.waiting = [self._request(str(n), stem) for n in range(count)]
        self.open, self.aborted, self.endings = {}, set(), {}
        self.answers = defaultdict(list)
        self.spoiled = defaultdict(set)  # By step, the requests on which some rank has gone wrong.
        self.failed, self.void_entries = set(), 0

    def _request(self, name, stem):
        rng = self._rng
        prompt = stem[: rng.choice([0, 4, 8])] + rng.choices(WORDS, k=rng.randint(1, 4))
        stops = frozenset(rng.sample(WORDS, rng.random() < 0.2))
        sampling, priority = rng.choice(SAMPLINGS), rng.choice([0, 0, -1, 1])
        shares = {"priority": priority, "tenancy": Tenancy(rng.choice("aab"))}
        return Request(name, prompt, rng.randint(1, 8), stops, sampling, **shares)

    def receive(self, wait):
        rng, messages = self._rng, []
        while self.waiting and rng.random() < 0.4:
            request = self.waiting.pop()
            self.open[request.id] = request
            messages.append(Submit.pack([request], [0]))
        if self.open and rng.random() < 0.03:
            name = rng.choice(list(self.open))
            self.aborted.add(name)
            messages.append(Abort(name, False))
        if wait and not (self.waiting or messages or self.open.keys() - self.aborted):
            messages.append(Shutdown(0))
        return messages

    def check(self, step, results):
        """Check what the ranks have found in a step, whether or not its tokens are still wanted."""
        found = {step.sequences[index].request.id for index in results.failures}
        spoiled = self.spoiled[step.plan.step]
        assert found <= spoiled, f"a false alarm for {found - spoiled}"
        self.failed |= found
        assert spoiled <= self.failed, "an unchecked token was sent"

    def send(self, message):
        for output in message.outputs if isinstance(message, StepUpdate) else ():
            name, request = output.request_id, self.open[output.request_id]
            if output.failure:
                assert output.failure.code is ErrorCode.VERDICT_MISMATCH, output.failure
            answer = self.answers[name]
            answer += output.tokens
            assert answer == true_answer(request.prompt, len(answer)), "a wrong token was sent"
            assert not request.stop_tokens & set(answer[:-1])
            if not output.failure:
                full = len(answer) == request.max_tokens or answer[-1] in request.stop_tokens
                assert full == bool(output.finish_reason)
            if output.finish_reason or output.failure:
                self.endings[name] = output.finish_reason or "mismatch"
                del self.open[name]


class RecordedDrills(Drills):
    def __init__(self, spoiled, *arguments):
        super().__init__(*arguments)
        self._spoiled = spoiled

    def _fired(self, drill, rows, index):
        self._spoiled[rows.plan.step].add(rows.request_ids[index])
        super()._fired(drill, rows, index)


class LaggingRunner(ModelRunner):
    """What it is asked to copy to the host is nonsense there, until a wait has seen it arrive."""

    def __init__(self, rng, *arguments):
        super().__init__(*arguments)
        self._rng, self._copies = rng, []

    def fetch(self, tensor):
        self._copies.append((on_host := torch.full_like(tensor, 12345), tensor.clone()))
        return on_host

    def mark(self):
        copies, self._copies = self._copies, []

        def is_done():
            while copies and self._rng.random() < 0.5:
                torch.Tensor.copy_(*copies.pop(0))
            return not copies

        return is_done


class Watched(Scheduler):
    def __init__(self, rng, clients, *arguments):
        super().__init__(*arguments)
        self._rng, self._clients = rng, clients

    def record_step_time(self, step, seconds):
        """With real step times, a seed would not give the same drafts twice."""
        super().record_step_time(step, self._rng.uniform(1, 2))

    def update(self, step, results):
        self._clients.check(step, results)
        self._clients.void_entries += int((~self.slots.is_live(step)).sum())
        return super().update(step, results)


def _random_config(rng, num_groups):
    block_size, batch, prefill = rng.choice([2, 3, 4]), rng.randint(1, 5), rng.choice([3, 8, 32])
    propose = rng.choice([0, 0, 1, 2])
    return SchedulerConfig(
        vocab_size=VOCAB, max_seq_len=LENGTH, max_batch_size=batch,
        token_budget=max(prefill, 3 * batch), prefill_budget=prefill, block_size=block_size,
        num_blocks=-(-LENGTH // block_size) + rng.choice([0, 1, 20]),
        prefix_caching=rng.random() < 0.7, max_proposed=propose, adaptive_drafts=rng.random() < 0.3,
        min_paced_rows=rng.choice([None, 1, 3]), num_groups=num_groups,
        runs_ahead=rng.random() < 0.8,
    )  # fmt: skip


@torch.inference_mode()  # Here too, since the ranks leave it in another order than they enter.
def simulate(seed):
    """Raises if anything is wrong. Returns counts of what happened."""
    rng = random.Random(seed)
    world_size = (
        rng.choice([16, 33, 64]) if seed % 40 == 0 else rng.choice([1, 2, 2, 2, 3, 3, 4, 7])
    )
    num_groups = rng.choice([n for n in range(1, world_size + 1) if world_size % n == 0])
    config, clients = _random_config(rng, num_groups), Clients(rng, num_groups)
    network = Network(world_size, rng)
    # Fewer than MAX_IN_A_ROW, which would stop the server.
    drills, kinds = [], ["token", "accept"] + ["state"] * (num_groups < world_size)
    for victim in rng.sample(range(1, 8), rng.randint(0, 3) * (world_size > 1)):
        drills.append(Drill(rng.choice(kinds), rng.randrange(world_size), victim))
        if num_groups > 1 and drills[-1].kind == "state":
            kinds.pop()  # Two might find one request, and do the same to all its group's ranks.
    seen = Counter({f"{world_size} ranks": 1, "in groups": num_groups > 1})
    seen[f"{world_size} ranks in groups"] += num_groups > 1

    def draft_fails():
        fails = rng.random() < 0.1 / world_size
        seen["failed drafts"] += fails
        return fails

    executors, recorders = [], []
    for rank in range(world_size):
        recorders.append(FlightRecorder(bytearray(HEADER_BYTES + 2**14)))
        host = InMemory(network, rank) if world_size > 1 else None
        group = Group(rank, world_size, host, recorders[-1].collective)
        group.divide(num_groups)
        model = Model(group, config, draft_fails)
        mine = [drill for drill in drills if drill.rank == rank]
        faults = RecordedDrills(clients.spoiled, mine, model, config.block_size)
        executors.append(Executor(group, recorders[-1]))
        executors[-1].attach(LaggingRunner(rng, group, model, config), faults)
    lookup = partial(NgramProposer, 2) if not config.max_proposed and rng.random() < 0.6 else None
    scheduler = Watched(rng, clients, config, lookup)
    leader = Leader(Engine(executors[0], scheduler), clients, None, step_timeout=60)
    leader._is_expert_load_due = lambda: leader._has_new_load and rng.random() < 0.1  # Not by time.
    network.run([leader.run, *(executor.run_worker for executor in executors[1:])])

    assert not clients.waiting
    assert clients.open.keys() <= clients.aborted, "a request was lost"
    assert len({recorder.progress() for recorder in recorders}) == 1
    assert scheduler.idle
    for group in scheduler.groups:
        assert group.block_pool.num_free == config.num_blocks, "a block has leaked"
        assert len(group.free_slots) == config.max_batch_size
    stats = scheduler.stats()
    assert stats.mismatches >= len(clients.failed)
    names = (
        "steps",
        "preemptions",
        "prefix_hits",
        "accepted_tokens",
        "host_verdicts",
        "mismatches",
    )
    others = {"aborts": len(clients.aborted), "void entries": clients.void_entries}
    return seen + Counter({n: getattr(stats, n) for n in names} | others)


def simulate_all(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += simulate(seed)
        except Exception as error:
            error.add_note(f"To replay it: python -m tests.simulation.schedule {seed}")
            raise
    return seen


if __name__ == "__main__":
    print(dict(simulate(int(sys.argv[1]))))
