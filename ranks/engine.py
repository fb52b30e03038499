"""The engine: rank 0's scheduler, grammars and step, with no HTTP, launcher or monitor.

    engine = Engine.load(Options(model="..."))
    engine.add_request(Request("a", prompt_tokens, max_tokens=16))
    while engine.has_unfinished_requests:
        for output in engine.step().outputs:
            print(output.request_id, output.tokens)

With several ranks only rank 0 has an engine. The others call `Executor.run_worker`.
"""

import time
from typing import NamedTuple

from lockstep.model.loading.dry_run import ModelSizes
from lockstep.ranks.options import Options
from lockstep.ranks.routed_experts import RoutedExperts
from lockstep.ranks.sampling.grammar import GrammarCompiler
from lockstep.ranks.sampling.grammar_cache import GrammarCache
from lockstep.ranks.sampling.grammar_tracker import GrammarTracker, unusable_grammar
from lockstep.ranks.sampling.masks import MadeMasks, MaskMaker
from lockstep.ranks.startup.startup import Startup
from lockstep.ranks.step import Begun, Commands, Executor, Proposed
from lockstep.ranks.tokenizer_info import TokenizerInfo
from lockstep.scheduler.commands import Command, CommandResult
from lockstep.scheduler.request import (
    Outputs,
    Request,
    RequestOutput,
    validate_length,
    validate_request,
)
from lockstep.scheduler.scheduler import Scheduler
from lockstep.scheduler.sequence import Sequence
from lockstep.scheduler.slots import Step
from lockstep.scheduler.step_plan import StepPlan, StepResults


class StepOutput(NamedTuple):
    outputs: Outputs  # What clients are to be told, including refusals.
    plan: StepPlan  # What was launched. If it runs ahead, the outputs are from the plan before.
    expert_load: list[list[int]] | None  # If the plan asked for it.


class _Pending(NamedTuple):
    """What rank 0 keeps of a step until its results come."""

    step: Step
    masks: MadeMasks
    launched_at: float


class Engine:
    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        grammars: GrammarCache | None = None,
        routed_model: ModelSizes | None = None,
    ) -> None:
        """With `routed_model`, the outputs have each token's routed experts."""
        self.executor = executor
        self.scheduler = scheduler
        self.routed_experts = None
        if routed_model:
            self.routed_experts = RoutedExperts(executor, scheduler, routed_model)
        self._grammars = GrammarTracker(scheduler, grammars) if grammars else None
        self._mask_maker = MaskMaker(scheduler, self._grammars)
        self._refusals: list[RequestOutput] = []
        self._in_flight: Proposed | None = None
        self._pending: _Pending | None = None
        self._finished_at = 0.0
        executor.timer.reset()  # Start-up does not count.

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
        is_routed = startup.options.enable_return_routed_experts
        routed_model = startup.plan.sizes.inputs.model if is_routed else None
        return cls(executor, startup.make_scheduler(sentence_end_tokens), grammars, routed_model)

    @property
    def has_unfinished_requests(self) -> bool:
        return not self.scheduler.idle or self.has_work

    @property
    def has_work(self) -> bool:
        """Whether the next step has anything to run, to finish or to report."""
        return bool(self.scheduler.has_work or self._in_flight or self._refusals)

    def add_request(self, request: Request, tokens_are_valid: bool = False) -> None:
        """Queue a request, whose id must be unique. A refusal comes out of the next `step`."""
        source, config = request.sampling.grammar, self.scheduler.config
        if tokens_are_valid:
            failure = validate_length(request, config.max_seq_len)
        else:
            failure = validate_request(request, config.vocab_size, config.max_seq_len)
        if source is not None and self._grammars is None:
            failure = unusable_grammar("the engine was started without a tokenizer")
        if failure:
            self._refusals.append(RequestOutput(request.id, failure=failure))
            return
        sequence = self.scheduler.add_request(request)
        if source is not None and self._grammars:
            self._grammars.add(sequence, source)

    def abort_request(self, request_id: str, answered: bool = False) -> None:
        """Drop a request. `answered` means that it met a stop string, and so ended well."""
        if answered:
            self.executor.cross_check.strikes.note_answer()
        if sequence := self.scheduler.abort_request(request_id):
            self._forget(sequence)

    def abort_all(self) -> None:
        for sequence in self.scheduler.abort_all():
            self._forget(sequence)

    def step(self) -> StepOutput:
        return self.run(self.schedule())

    def schedule(self, gather_expert_load: bool = False) -> Step:
        self.executor.timer.enter("schedule")
        for request_id, failure in (self._grammars.before_step() if self._grammars else {}).items():
            self.abort_request(request_id)
            self._refusals.append(RequestOutput(request_id, failure=failure))
        return self.scheduler.schedule(gather_expert_load)

    def run(self, step: Step) -> StepOutput:
        """Run a step on all ranks. Its masks are made while the device runs its forward pass."""
        began, (begun, outputs) = time.monotonic(), self._begin(step.plan)
        if begun.launched:
            self._pending = _Pending(step, masks := self._mask_maker.make_masks(step), began)
            self._in_flight, results = self.executor.end(begun, masks.masks)
            outputs = self._apply(results) if results else outputs
        # Refusals go first, so that one refused choice of a request stops the others' tokens too.
        outputs.others[:0], self._refusals = self._refusals, []
        return StepOutput(outputs, step.plan, begun.expert_load)

    def check_health(self) -> None:
        """Raise `Disagreement` if a rank keeps failing the cross-check.

        It is apart from `step`, so that the caller can first deliver that step's failures.
        """
        self.executor.cross_check.strikes.raise_at_limit()

    def run_command(self, command: Command, commands: Commands) -> CommandResult:
        """Run a command on all ranks. No request may be open."""
        assert self.scheduler.idle
        self._begin(plan := self.scheduler.command_plan(command))
        result = commands.run(command, plan.step)
        if result.source or not result.has_weights:  # The caches have gone with the weights.
            self.scheduler.reset_prefix_cache()
        return result

    def stop_workers(self) -> None:
        """Make `Executor.run_worker` return on the other ranks."""
        self._begin(StepPlan(0, shutdown=True))

    def _begin(self, plan: StepPlan) -> tuple[Begun, Outputs]:
        before, self._in_flight = self._in_flight, None
        begun = self.executor.begin(plan, before)
        return begun, self._apply(begun.results) if begun.results else Outputs()

    def _apply(self, results: StepResults) -> Outputs:
        assert self._pending
        (step, masks, launched_at), self._pending = self._pending, None
        self.executor.timer.enter("schedule")
        began, self._finished_at = max(launched_at, self._finished_at), time.monotonic()
        self.scheduler.record_step_time(step, self._finished_at - began)
        self._mask_maker.apply_failures(step, masks, results)
        if self.routed_experts and results.routed is not None:
            self.routed_experts.add_to(step, results.routed, results)
        outputs, ended, rewinds = self.scheduler.update(step, results)
        for sequence in ended:
            self._forget(sequence)
        for rewind in rewinds:
            self._mask_maker.rewind(rewind.sequence)
        if ended and any(output.finish_reason for output in outputs.others):
            self.executor.cross_check.strikes.note_answer()
        return outputs

    def _forget(self, sequence: Sequence) -> None:
        self._mask_maker.remove(sequence)
        if self._grammars:
            self._grammars.remove(sequence)
