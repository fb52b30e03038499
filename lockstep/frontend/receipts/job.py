"""`lockstep verify`: prints a line for each answer in a file."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from pathlib import Path

import structlog

from lockstep.config import VerifyTask
from lockstep.frontend.errors import ApiError
from lockstep.frontend.receipts.reading import Claim, read_claims
from lockstep.frontend.receipts.verifier import Finding, Status
from lockstep.frontend.service import Service, when_there_is_room
from lockstep.frontend.tenants import ANONYMOUS

log = structlog.get_logger()


async def run_verify(service: Service, task: VerifyTask) -> int:
    """Return the job's exit status."""

    async def verify(claim: Claim) -> Finding:
        return await when_there_is_room(partial(service.verifier.verify, claim, ANONYMOUS))

    try:
        claims = await asyncio.to_thread(lambda: read_claims(Path(task.path).read_bytes()))
        findings = await service.verifier.verify_all(claims, verify)
    except (ApiError, OSError) as error:
        log.error(f"cannot verify: {error}")
        return 1
    lines = "".join(f"{each.name}: {each.status}. {each.message}\n" for each in findings)
    with suppress(BrokenPipeError), os.fdopen(1, "w", closefd=False) as output:
        output.write(lines)
    statuses = {each.status for each in findings}
    if Status.DIFFERS in statuses:
        return task.DIFFERS
    return task.UNVERIFIABLE if Status.UNVERIFIABLE in statuses else 0
