"""What the processes beside the ranks are to do."""

import msgspec

from lockstep.logs import LogSettings


class Serve(msgspec.Struct, frozen=True, tag=True):
    host: str
    port: int
    api_keys: list[str]


class Answer(msgspec.Struct, frozen=True, tag=True):
    prompt: str
    raw: bool
    max_tokens: int | None
    temperature: float
    seed: int | None


class BatchJob(msgspec.Struct, frozen=True, tag=True):
    input: str
    output: str


class Habits(msgspec.Struct, frozen=True):
    """How requests are read and answered. Each field is the option of the same name."""

    served_model_name: list[str]
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    force_greedy: bool = False
    content_loop_watchdog: bool = False


class Oversight(msgspec.Struct, frozen=True):
    """What the sentries go by. Each field is the option of the same name."""

    host: str = "127.0.0.1"
    probe_port: int | None = None
    join_timeout: float = 1800.0
    shutdown_timeout: float = 300.0
    flight_dir: str | None = None
    flight_tokens: bool = False


class Job(msgspec.Struct, frozen=True):
    task: Serve | Answer | BatchJob
    habits: Habits
    oversight: Oversight
    logs: LogSettings


class Briefing(msgspec.Struct, frozen=True):
    job: Job
    folder: str
    address: str
    listener: int | None  # The descriptor of a socket that is listening already.
    sentry: int  # That of one whose other end rank 0's sentry holds.
    sentry_pid: int
    step_timeout: float
