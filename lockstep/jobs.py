"""What rank 0 tells the front end when it starts it."""

import msgspec

from lockstep.logs import LogSettings


class Serve(msgspec.Struct, frozen=True, tag=True):
    host: str
    port: int


class Answer(msgspec.Struct, frozen=True, tag=True):
    prompt: str
    raw: bool
    max_tokens: int | None
    temperature: float
    seed: int | None


Job = Serve | Answer


class Briefing(msgspec.Struct, frozen=True):
    job: Job
    model: str
    folder: str
    address: str
    listener: int | None  # The descriptor of a socket that is listening already.
    step_timeout: float
    logs: LogSettings
