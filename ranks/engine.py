"""The engine: rank 0's scheduler, grammars and step, with no HTTP, launcher or monitor.

    engine = Engine.load(Options(model="..."))
    engine.add_request(Request("a", prompt_tokens, max_tokens=16))
    while engine.has_unfinished_requests:
        for output in engine.step().outputs:
            print(output.request_id, output.tokens)

With several ranks only rank 0 has an engine. The others call `Executor.run_worker`.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from lockstep.ranks.options import Options
from lockstep.ranks.routed_experts import RoutedExperts
from lockstep.ranks.sampling.grammar import GrammarCompiler
from lockstep.ranks.sampling.grammar_cache import GrammarCache
from lockstep.ranks.sampling.grammar_pacer import GrammarPacer, unusable_grammar
from lockstep.ranks.sampling.masks import MaskMaker, StepMasks
from lockstep.ranks.startup.startup import Startup
from lockstep.ranks.step import Executor
from lockstep.ranks.tokenizer_info import TokenizerInfo
from lockstep.ranks.tracing.phase_timer import PhaseTimer
from lockstep.scheduler.commands import Command, CommandResult
from lockstep.scheduler.request import Request, RequestOutput, validate_length, validate_request
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.step_plan import SequenceResult, StepPlan


class StepOutput(NamedTuple):
    outputs: list[RequestOutput]  # What clients are to be told, including refusals.
    plan: StepPlan
    results: list[SequenceResult]  # For each of the plan's entries, before stop rules.
    began: float  # By `time.monotonic`.


class Engine:
    def __init__(
        self, executor: Executor, scheduler: Scheduler, grammars: GrammarCache | None = None
    ) -> None:
        self.executor = executor
        self.scheduler = scheduler
        # Called in each step while the device works. It may add and abort requests.
        self.poll_requests: Callable[[], None] = lambda: None
        self.on_plan: Callable[[StepPlan], None] = lambda plan: None  # Called before it runs.
        self.routed_experts: RoutedExperts | None = None
        self._pacer = GrammarPacer(scheduler, grammars) if grammars else None
        self._mask_maker = MaskMaker(scheduler, self._pacer)
        self._refusals: list[RequestOutput] = []
        self._in_step = False
        self._aborts_after_step: list[str] = []
        scheduler.on_remove = self._forget
        self._connect_executor()
        executor.timer = PhaseTimer()  # A new one, so that start-up is not counted.

    @classmethod
    def load(cls, options: Options, tokenizer: TokenizerInfo | None = None) -> "Engine":
        """Load a model in this process, on one rank. Raises `StartupError` with the cause."""
        startup = Startup(options)
        startup.read_config()
        return cls.from_startup(startup, startup.load(), tokenizer)

    @classmethod
    def from_startup(
        cls, startup: Startup, executor: Executor, tokenizer: TokenizerInfo | None = None
    ) -> "Engine":
        """Make rank 0's engine. Without a tokenizer it refuses grammars and detects no loops."""
        grammars, sentence_end_tokens = None, None
        if tokenizer:
            vocab_size = startup.scheduler_config.vocab_size
            compiler = GrammarCompiler(tokenizer.json, tokenizer.eos_tokens, vocab_size)
            grammars, sentence_end_tokens = GrammarCache(compiler), tokenizer.sentence_end_tokens
        engine = cls(executor, startup.make_scheduler(sentence_end_tokens), grammars)
        if startup.options.enable_return_routed_experts:
            model = startup.plan.sizes.inputs.model
            engine.routed_experts = RoutedExperts(executor, engine.scheduler, model)
        return engine

    @property
    def has_unfinished_requests(self) -> bool:
        return not self.scheduler.idle or bool(self._refusals)

    def add_request(self, request: Request, tokens_are_valid: bool = False) -> None:
        """Queue a request, whose id must be unique. A refusal comes out of the next `step`."""
        source, config = request.sampling.grammar, self.scheduler.config
        if tokens_are_valid:
            failure = validate_length(request, config.max_seq_len)
        else:
            failure = validate_request(request, config.vocab_size, config.max_seq_len)
        if source is not None and self._pacer is None:
            failure = unusable_grammar("the engine was started without a tokenizer")
        if failure:
            self._refusals.append(RequestOutput(request.id, failure=failure))
            return
        sequence = self.scheduler.add_request(request)
        if source is not None and self._pacer:
            self._pacer.add(sequence, source)

    def abort_request(self, request_id: str, answered: bool = False) -> None:
        """Drop a request, at the end of the step if one is in flight.

        `answered` says that it ended well, at a stop string, and did not just lose its client.
        """
        if answered:
            self.executor.cross_check.strikes.note_answer()
        if self._in_step:
            self._aborts_after_step.append(request_id)
        else:
            self.scheduler.abort_request(request_id)

    def step(self) -> StepOutput:
        """Schedule a step, run it on all ranks, and apply its results.

        With nothing to run, the other ranks get an empty plan, which shows that all are alive.
        """
        scheduler, executor = self.scheduler, self.executor
        executor.timer.enter("schedule")
        if self._pacer:
            self._refusals += self._pacer.before_step()

        began, self._in_step = time.monotonic(), True
        self.on_plan(plan := scheduler.schedule())
        _, results = executor.step(plan)
        self._in_step = False

        executor.timer.enter("schedule")
        scheduler.record_step_time(time.monotonic() - began)
        if self.routed_experts and results:
            self.routed_experts.add_to(plan, results)
        outputs = scheduler.update(*self._mask_maker.apply_failures(plan, results))
        self._mask_maker.follow_rewinds(outputs)
        while self._aborts_after_step:
            scheduler.abort_request(self._aborts_after_step.pop())
        if any(output.finish_reason for output in outputs):
            executor.cross_check.strikes.note_answer()
        # Refusals go first, so that one refused choice of a request stops the others' tokens too.
        outputs, self._refusals = self._refusals + outputs, []
        return StepOutput(outputs, plan, results, began)

    def check_health(self) -> None:
        """Raise `Disagreement` if a rank keeps failing the cross-check.

        It is apart from `step`, so that the caller can first deliver that step's failures.
        """
        self.executor.cross_check.strikes.raise_at_limit()

    def expert_load(self) -> tuple[list[list[int]], list[int]]:
        """Count the rows routed since start-up: to each layer's experts, and to each rank.

        Call it between steps. Each attention group counts its own rows, so the others are asked.
        """
        executor, runner = self.executor, self.executor.runner
        if self.scheduler.config.num_groups > 1:
            executor.step(StepPlan(0, gather_expert_load=True))
            by_expert = executor.expert_load
        else:
            by_expert = runner.read(runner.decoder.expert_load).tolist()
        return by_expert, runner.decoder.rows_by_rank(by_expert)

    def run_command(self, command: Command) -> CommandResult:
        """Run a command on all ranks. No request may be open."""
        assert self.scheduler.idle
        executor = self.executor
        plan, _ = executor.step(self.scheduler.command_plan(command))
        # The warm-up step of new weights is not the scheduler's.
        executor.make_masks, executor.while_device_works = lambda plan: StepMasks(), lambda: None
        result = executor.run_command(command, plan.step)
        self._connect_executor()
        if result.source or not result.has_weights:  # The caches have gone with the weights.
            self.scheduler.reset_prefix_cache()
        return result

    def stop_workers(self) -> None:
        """Make `Executor.run_worker` return on the other ranks."""
        self.executor.step(StepPlan(0, shutdown=True))

    def _connect_executor(self) -> None:
        self.executor.make_masks = self._mask_maker.make_masks
        self.executor.while_device_works = self._prepare_next_step

    def _forget(self, sequence: Sequence) -> None:
        self._mask_maker.remove(sequence)
        if self._pacer:
            self._pacer.remove(sequence)

    def _prepare_next_step(self) -> None:
        """Do the part of the next plan's work that does not depend on this step's verdicts."""
        self.executor.timer.enter("schedule")
        self.poll_requests()
        self.scheduler.precompute_hashes()
        self.executor.timer.enter("verdict")
