"""`lockstep generate --input`: runs the requests that have no result in the output file yet."""

import asyncio

import msgspec
import structlog
from tqdm import tqdm

from lockstep.config import BatchTask
from lockstep.frontend.batch.input_file import InputLine, LineKey, read_input
from lockstep.frontend.batch.output_file import OutputFile
from lockstep.frontend.errors import ApiError
from lockstep.frontend.service import Service, when_there_is_room
from lockstep.frontend.tasks import run_copies

log = structlog.get_logger()


async def run_batch(service: Service, task: BatchTask, output: OutputFile) -> int:
    """Run a batch job, and return its exit status.

    The status is 0 once every line has a record in the output, whether of a result or of an error.
    """
    try:
        return await _run_job(service, task, output)
    except OSError as error:
        log.error(f"the job cannot go on: {error}. Run the same command again to resume it.")
        return 1


async def _run_job(service: Service, task: BatchTask, output: OutputFile) -> int:
    assert service.engine.record
    model_digest = service.engine.record.model_digest()
    keys, conflicts = await asyncio.to_thread(_survey, task, output, model_digest)
    if conflicts:
        log.error(
            f"the job cannot resume: {conflicts[0]}. Remove its record from {task.output_path}, "
            "or name another --output.",
            such_lines=len(conflicts),
        )
        return 1
    if task.retry_errors:
        await asyncio.to_thread(output.drop_errors, keys)
    if others := output.other_names(service.model.names):
        log.warning(
            "the output has records from another model", earlier=others, now=task.checkpoint
        )
    resumed = sum(key in output for key in keys)
    errors = old_errors = sum(map(output.has_error, keys))
    lines = (line for line in read_input(task.input_path) if line.key not in output)
    new = 0

    async def worker() -> None:
        nonlocal new, errors
        for line in lines:
            try:
                response, error = await _run_line(service, line)
            except ApiError:
                return  # The server is stopping. The line is left for the next run.
            output.append(line, response, error, model_digest)
            new += 1
            if error is not None:
                errors += 1
            progress.update()
            await asyncio.sleep(0)  # Invalid lines never wait, so many would block the loop.

    # With twice as many workers as slots, a free slot never waits for a prompt to be tokenized.
    num_workers = 2 * service.engine.limits.max_batch_size
    with tqdm(total=len(keys), initial=resumed, desc="Requests", unit="request") as progress:
        await run_copies(worker, num_workers)
    output.sync()
    if old_errors:
        log.warning("errors of earlier runs were kept; --retry-errors runs them again")
    left = len(keys) - resumed - new
    log.info("job ended", resumed=resumed, new=new, errors=errors, left=left)
    return 1 if left > 0 else 0


def _survey(
    task: BatchTask, output: OutputFile, model_digest: str
) -> tuple[set[LineKey], list[str]]:
    """Return the keys of all lines, and what is wrong with those whose answers cannot stay."""
    keys, conflicts = set(), []
    for line in read_input(task.input_path):
        keys.add(line.key)
        if conflict := output.conflict(line, model_digest):
            conflicts.append(f"line {line.line_number} of {task.input_path} {conflict}")
    return keys, conflicts


async def _run_line(service: Service, line: InputLine) -> tuple[object, object]:
    """Run one line, and return the `response` and `error` of its output record.

    A request that finds the queue full is retried. This raises only if the server is unavailable.
    """
    if line.error:
        return None, {"code": line.error.code, "message": str(line.error)}

    async def attempt() -> object:
        reply = await service.prepare(line.url, msgspec.json.encode(line.body))
        if reply.generation.streamed:
            raise ApiError("A request in a batch cannot be streamed.", param="stream")
        body = await service.whole_reply(reply)
        return {"status_code": 200, "request_id": reply.generation.id, "body": body}

    try:
        return await when_there_is_room(attempt), None
    except ApiError as error:
        if error.status == 503:
            raise
        response = {"status_code": error.status, "request_id": line.id, "body": error.body()}
        return response, {"code": error.code or "invalid_request", "message": str(error)}
