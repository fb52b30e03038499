"""Times the host's share of a decoding step with no model, on made-up results."""

import statistics
import time

import msgspec
import torch

from lockstep.bench.report import Row
from lockstep.ranks.runner.block_tables import BlockTables
from lockstep.ranks.runner.inputs import prepare_inputs
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.scheduler.config import SchedulerConfig
from lockstep.scheduler.request import Request
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.step_plan import SequenceResult, StepPlan

STEPS = 200
BLOCK_SIZE = 16
SAMPLED = SequenceResult([7])


def scheduler_seconds(num_sequences: int, context: int) -> float:
    """Return the median time of `schedule` and `update` together."""
    scheduler, _ = _start_decoding(num_sequences, context)
    results, seconds = [SAMPLED] * num_sequences, []
    for _ in range(STEPS):
        began = time.perf_counter()
        scheduler.update(scheduler.schedule(), results)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def plan_cost(num_sequences: int, context: int) -> Row:
    """Measure a plan's size, and the time to make, encode, record, decode and apply it.

    That is all the work on the plan that rank 0 and a worker do between them.
    """
    scheduler, block_tables = _start_decoding(num_sequences, context)
    recorder, decoder = FlightRecorder(), msgspec.msgpack.Decoder(StepPlan)
    results, sizes, seconds = [SAMPLED] * num_sequences, [], []
    for _ in range(STEPS):
        began = time.perf_counter()
        plan = scheduler.schedule()
        message = msgspec.msgpack.encode(plan)
        recorder.plan(message)
        prepare_inputs(decoder.decode(message), block_tables, BLOCK_SIZE, None).to_device()
        scheduler.precompute_hashes()
        scheduler.update(plan, results)
        seconds.append(time.perf_counter() - began)
        sizes.append(len(message))
    return {
        "Sequences": num_sequences,
        "Context": context,
        "Largest plan, kB": max(sizes) / 1000,
        "Host time, ms": 1000 * statistics.median(seconds),
    }


def roomy_config(
    slots: int, context: int, steps: int, vocab_size: int, num_groups: int = 1
) -> SchedulerConfig:
    """Give each group room to take all its prompts in one step, and to decode for `steps` more."""
    max_seq_len = context + 2 * steps
    return SchedulerConfig(
        vocab_size=vocab_size,
        max_seq_len=max_seq_len,
        max_batch_size=slots,
        token_budget=slots * context,
        prefill_budget=slots * context,
        block_size=BLOCK_SIZE,
        num_blocks=slots * -(-max_seq_len // BLOCK_SIZE),
        num_groups=num_groups,
    )


def _start_decoding(num_sequences: int, context: int) -> tuple[Scheduler, BlockTables]:
    """Run all prompts in one step. Their lengths differ, so every step needs some new blocks."""
    config = roomy_config(num_sequences, context, STEPS, vocab_size=2**16)
    scheduler = Scheduler(config)
    for number in range(num_sequences):
        request_id = f"{number:040}"  # As long as a real request's.
        scheduler.add_request(Request(request_id, [number] * (context - number % BLOCK_SIZE)))
    plan = scheduler.schedule()
    block_tables = BlockTables.for_config(config, torch.device("cpu"))
    block_tables.update(plan)
    scheduler.update(plan, [SAMPLED] * num_sequences)
    return scheduler, block_tables
