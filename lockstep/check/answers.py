"""Tiny random models, and their answers to fixed requests."""

import random
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from lockstep.bench.shapes import TINY_SHAPES
from lockstep.bench.synthetic import write_random
from lockstep.ranks.engine import Engine
from lockstep.ranks.startup.startup import Startup
from lockstep.scheduler.request import Request, SamplingParams

# Each family with whether it is in FP8, and the key of its number of experts. Between them they
# have both kinds of attention, of routing and of GEMM. Each takes a GPU a minute to compile for.
MODELS = {"qwen3_moe": (False, "num_experts"), "deepseek_v3": (True, "n_routed_experts")}
# The longest prompt has two segments of keys for either attention.
PROMPT_LENGTHS, ANSWER_TOKENS = (1, 19, 70, 1050), 8
MAX_POSITIONS = 1100
SAMPLINGS = (
    SamplingParams(logprobs=0, prompt_logprobs=0),
    SamplingParams(0.8, top_p=0.9, top_k=40, seed=1, logprobs=0, prompt_logprobs=0),
)


class WrongAnswer(Exception):
    """A request failed, such as by the cross-check."""


class Answers(NamedTuple):
    """Those of all requests, end to end."""

    tokens: list[int]
    logprobs: list[float]
    prompt_logprobs: list[float]

    def distance(self, other: "Answers") -> float:
        """This is a median, since rounding can send a few rows to other experts."""
        pairs = zip(self.prompt_logprobs, other.prompt_logprobs, strict=True)
        return statistics.median(abs(mine - theirs) for mine, theirs in pairs)


def write_models(folder: Path, ranks: int) -> None:
    for family, (fp8, experts) in MODELS.items():
        fields: dict[str, Any] = {"model_type": family, "max_position_embeddings": MAX_POSITIONS}
        fields[experts] = ranks + -ranks % 8
        (folder / family).mkdir()
        write_random(folder / family, TINY_SHAPES[family] | fields, fp8)


def run_requests(startup: Startup, at_once: tuple[bool, ...]) -> list[Answers]:
    """Load a model, and answer the requests together or one by one. Workers get no answers."""
    startup.read_config()
    executor = startup.load()
    startup.finish()
    if startup.group.rank:
        executor.run_worker()
        return []
    engine = Engine.from_startup(startup, executor)
    try:
        return [_answer(engine, together) for together in at_once]
    finally:
        engine.stop_workers()


def _answer(engine: Engine, together: bool) -> Answers:
    rng, vocabulary = random.Random(0), range(engine.scheduler.config.vocab_size)
    requests = [
        Request(str(n), rng.choices(vocabulary, k=length), ANSWER_TOKENS, sampling=SAMPLINGS[n % 2])
        for n, length in enumerate(PROMPT_LENGTHS)
    ]
    by_id = {request.id: Answers([], [], []) for request in requests}
    for batch in [requests] if together else [[request] for request in requests]:
        for request in batch:
            engine.add_request(request)
        while engine.has_unfinished_requests:
            for output in engine.step().outputs:
                if output.failure:
                    raise WrongAnswer(output.failure.message)
                answer = by_id[output.request_id]
                answer.tokens.extend(output.tokens)
                answer.logprobs.extend(each.logprob for each in output.logprobs)
                answer.prompt_logprobs.extend(each.logprob for each in output.prompt_logprobs)
    fields = zip(*by_id.values(), strict=True)
    return Answers._make([value for part in parts for value in part] for parts in fields)
