"""Verifies receipts: the ranks draw every token of an answer again, in one prefill."""

import asyncio
import enum
import uuid
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from msgspec import Struct
from msgspec.structs import replace

from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.errors import ApiError
from lockstep.frontend.grammar.validator import GrammarValidator
from lockstep.frontend.receipts.reading import Claim
from lockstep.frontend.receipts.receipt import Origin, Receipt
from lockstep.frontend.submission import Submission
from lockstep.frontend.tasks import run_copies
from lockstep.frontend.tenants import Tenant
from lockstep.scheduler.request import Request, Tenancy, validate_request

COMPARED = {"model_digest": "model", "release": "release", "kernels": "kernels"}


class Status(enum.StrEnum):
    VERIFIED = "verified"
    DIFFERS = "differs"
    UNVERIFIABLE = "unverifiable"


class Finding(Struct, frozen=True):
    name: str
    status: Status
    message: str
    position: int | None = None  # The first in the answer that differs, from 0.


class Verifier:
    def __init__(self, engine: EngineClient, validator: GrammarValidator) -> None:
        self._engine = engine
        self._validator = validator
        # A replay that has masks needs many in a step, and the memory plan has room for one's.
        self._masked = asyncio.Lock()

    async def verify_all(
        self, claims: list[Claim], verify: Callable[[Claim], Awaitable[Finding]]
    ) -> list[Finding]:
        """Run `verify` on as many claims at a time as the server has slots."""
        findings: dict[int, Finding] = {}
        numbered = enumerate(claims)

        async def work() -> None:
            for number, claim in numbered:
                findings[number] = await verify(claim)
                await asyncio.sleep(0)  # One that cannot be verified never waits.

        await run_copies(work, min(self._engine.limits.max_batch_size, len(claims)))
        return [findings[number] for number in range(len(claims))]

    async def verify(self, claim: Claim, tenant: Tenant, flow: str = "") -> Finding:
        """Raises an ApiError only for a fault of the server's, or a full queue."""
        name, receipt = claim
        try:
            if receipt is None:
                raise ApiError("It has no receipt.")
            self._check_origin(receipt.origin, self._engine.served_by.origin)
            replayed = await self._replay(receipt, tenant, flow)
        except ApiError as error:
            if error.status != 400:
                raise
            return Finding(name, Status.UNVERIFIABLE, str(error))
        if difference := first_difference(receipt, replayed):
            position, what = difference
            return Finding(name, Status.DIFFERS, f"At position {position}, {what}.", position)
        return Finding(name, Status.VERIFIED, f"All {len(replayed)} tokens and their logits agree.")

    def check_options(self) -> None:
        """Raise an ApiError unless this server can give and verify receipts."""
        record = self._engine.record
        if option := record and record.why_bits_may_differ():
            message = f"This server has {option}, so a prefill may not give an answer's bits again."
            raise ApiError(f"{message} It has no receipts.", param="receipt")

    def _check_origin(self, claimed: Origin, own: Origin | None) -> None:
        for field, word in COMPARED.items():
            if (theirs := getattr(claimed, field)) != (ours := getattr(own, field, None)):
                raise ApiError(f"It is for the {word} {theirs!r:.60}, and this is {ours!r}.")
        self.check_options()

    async def _replay(self, receipt: Receipt, tenant: Tenant, flow: str) -> list[tuple[int, int]]:
        engine, parameters, limits = self._engine, receipt.parameters, self._engine.limits
        stops, answer = frozenset(parameters.stop_token_ids), receipt.token_ids
        length = next((n for n, token in enumerate(answer, 1) if token in stops), len(answer))
        request = Request(
            id=(name := f"verify-{uuid.uuid4().hex}"),
            prompt=receipt.prompt_token_ids + answer[: length - 1],
            max_tokens=1,
            stop_tokens=stops,
            sampling=replace(parameters.sampling(), answer_start=len(receipt.prompt_token_ids)),
            cache_salt=name,  # So that no other request can tell what was verified.
            priority=max(0, tenant.highest_priority or 0),
            tenancy=Tenancy(tenant.label, tenant.weight, flow),
        )
        if failure := validate_request(request, limits.vocab_size, limits.max_seq_len):
            raise ApiError.from_failure(failure)
        source = parameters.grammar, limits.vocab_size, parameters.grammar_frame
        sampling = replace(request.sampling, grammar=await self._validator.validate(*source))
        submission = Submission([replace(request, sampling=sampling)])
        async with self._masked if sampling.grammar or sampling.has_token_limits else nullcontext():
            engine.submit(submission)
            try:
                (output, served_by), *_ = await submission.read()
            finally:
                engine.abort(name)
        if output.failure:
            raise ApiError.from_failure(output.failure)
        if not output.tokens:
            raise ApiError("The server was paused during the verification. Try again.", 409)
        self._check_origin(receipt.origin, served_by.origin)  # The weights may have been updated.
        return output.replayed


def first_difference(receipt: Receipt, replayed: list[tuple[int, int]]) -> tuple[int, str] | None:
    """Return the first position in the answer that a replay does not bear out, and the reason."""
    for position, (claimed, (drawn, digest)) in enumerate(
        zip(receipt.token_ids, replayed, strict=False)
    ):
        if digest != receipt.digest_at(position):
            return position, "the model gives other logits"
        if drawn != claimed:
            return position, f"the logits and parameters give token {drawn}, not {claimed}"
    if len(replayed) < len(receipt.token_ids):
        return len(replayed), "the answer goes on after a stop token"
    return None
