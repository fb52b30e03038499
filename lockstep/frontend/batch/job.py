"""`lockstep generate --input`: runs what the output file does not hold yet."""

import asyncio

import structlog
from tqdm import tqdm

from lockstep.frontend.batch.files import Line, Results, read_lines
from lockstep.frontend.errors import ApiError
from lockstep.frontend.service import Service

log = structlog.get_logger()

RETRY_SECONDS = 0.5


async def run_batch(service: Service, path: str, results: Results) -> int:
    """The exit status is 0 once every line has a record, be it a result or an error."""
    done = await asyncio.to_thread(lambda: [line in results for line in read_lines(path)])
    lines = (line for line in read_lines(path) if line not in results)
    progress = tqdm(total=len(done), initial=sum(done), desc="Requests", unit="request")
    new = errors = 0

    async def work() -> None:
        nonlocal new, errors
        for line in lines:
            try:
                response, error = await _answer(service, line)
            except ApiError:
                return  # The server is stopping. The line is left for the next run.
            results.append(line, response, error)
            new += 1
            errors += error is not None
            progress.update()
            await asyncio.sleep(0)  # A run of bad lines must not starve the link to rank 0.

    # Twice the batch, so that a slot never waits for a prompt to be read.
    try:
        await asyncio.gather(*(work() for _ in range(2 * service.engine.limits.max_batch_size)))
        results.sync()
    except OSError as error:
        log.error(f"the job cannot go on: {error}")
        return 1
    finally:
        progress.close()
    left = len(done) - sum(done) - new
    log.info("job ended", resumed=sum(done), new=new, errors=errors, left=left)
    return int(left > 0)


async def _answer(service: Service, line: Line) -> tuple[object, object]:
    """The record's `response` and `error`. Raises only if the server is unavailable."""
    if line.problem:
        return None, {"code": line.problem.code, "message": str(line.problem)}
    while True:
        try:
            reply = await service.prepare(line.url, line.body or {})
            if reply.body.stream:
                raise ApiError("A request in a batch cannot be streamed.", param="stream")
            body = await service.whole(reply)
            return {"status_code": 200, "request_id": reply.id, "body": body}, None
        except ApiError as error:
            if error.status == 503:
                raise
            if error.status != 429:
                response = {
                    "status_code": error.status,
                    "request_id": line.id,
                    "body": error.body(),
                }
                return response, {"code": error.code or "invalid_request", "message": str(error)}
        await asyncio.sleep(RETRY_SECONDS)
