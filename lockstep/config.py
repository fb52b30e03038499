"""The configuration of the front end and the monitors. That of the ranks is in ranks/options.py."""

import os
from typing import Annotated, Any, ClassVar

import msgspec

from lockstep.layout import Layout
from lockstep.logs import LogSettings
from lockstep.ranks.options import Options

API_KEY_VARIABLES, ADMIN_KEY_VARIABLE = ("LOCKSTEP_API_KEY", "VLLM_API_KEY"), "LOCKSTEP_ADMIN_KEY"
ADMIN_LABEL = "admin"  # Of an admin key that is not one of the API keys.
# These two are how the processes find each other, and are not for users to set.
LAUNCHER_VARIABLE, CLIENT_VARIABLE = "LOCKSTEP_LAUNCHER", "LOCKSTEP_CLIENT_FD"


def environment_api_key() -> str | None:
    """Return the key in the first of `API_KEY_VARIABLES` that holds one."""
    keys = (os.environ.get(name, "").strip() for name in API_KEY_VARIABLES)
    return next(filter(None, keys), None)


class ApiKey(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An entry of --api-key-file."""

    key: str
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1000)] = 1.0
    highest_priority: int | None = 0  # None is no limit. A file cannot say that.


class Keys(msgspec.Struct, frozen=True):
    api: dict[str, ApiKey] = {}  # By label. Without any, a request needs no key.
    admin: str | None = None

    @classmethod
    def numbered(cls, keys: list[str], admin: str | None = None) -> "Keys":
        """Label keys that came without labels. Of several, none may overtake the others."""
        keys = list(dict.fromkeys(keys))
        limit = 0 if keys[1:] else None
        return cls({f"key-{n}": ApiKey(key, 1.0, limit) for n, key in enumerate(keys, 1)}, admin)


class ServeTask(msgspec.Struct, frozen=True, tag=True):
    """`lockstep serve`: answer HTTP requests until told to stop."""

    host: str
    port: int
    keys: Keys


class ClientTask(msgspec.Struct, frozen=True, tag=True):
    """`lockstep.LLM`: answer the program that started the server, until that disconnects."""

    fd: int  # A socket that is connected to it.


class PromptTask(msgspec.Struct, frozen=True, tag=True):
    """`lockstep generate PROMPT`: print the answer to one prompt."""

    prompt: str
    raw: bool  # Whether to continue the text as it is, without the chat template.
    max_tokens: int | None
    temperature: float
    seed: int | None


class BatchTask(msgspec.Struct, frozen=True, tag=True):
    """`lockstep generate --input`: run a file of requests."""

    input_path: str
    output_path: str
    retry_errors: bool
    checkpoint: str  # The model, and any revision, as the records name it.


class VerifyTask(msgspec.Struct, frozen=True, tag=True):
    """`lockstep verify`: check the receipts in a file."""

    path: str

    # The job's exit statuses, which no fault of the ranks has. The command turns them into its own.
    DIFFERS: ClassVar = 101
    UNVERIFIABLE: ClassVar = 102


Task = ServeTask | ClientTask | PromptTask | BatchTask | VerifyTask


class FrontendConfig(msgspec.Struct, frozen=True):
    """How requests are parsed and answered. Each field is filled from the flag of the same name."""

    served_model_name: list[str]
    chat_template: str | None = None
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    force_greedy: bool = False
    content_loop_watchdog: bool = False
    strict_parameters: bool = False
    disable_any_whitespace: bool = False
    default_chat_template_kwargs: dict[str, Any] = {}
    generation_config: str = "auto"  # "vllm" passes over the checkpoint's sampling defaults.
    override_generation_config: dict[str, Any] = {}
    allowed_origins: list[str] = []
    disable_access_log_for_endpoints: list[str] = []
    expert_metrics: bool = True
    enable_weight_updates: bool = False
    share_prefix_cache: bool = False
    tokenizer_mode: str = "auto"

    # These are part of the model's fingerprint, as are the template, format and defaults in use.
    changes_answers: ClassVar = (
        "reasoning_parser", "force_greedy", "disable_any_whitespace",
        "default_chat_template_kwargs",
    )  # fmt: skip


class MonitorConfig(msgspec.Struct, frozen=True):
    """Probes, timeouts and flight records. Each field is filled from the flag of the same name."""

    host: str = "127.0.0.1"
    probe_port: int | None = None
    join_timeout: float = 1800.0
    shutdown_timeout: float = 300.0
    flight_dir: str | None = None
    flight_tokens: bool = False


class Job(msgspec.Struct, frozen=True):
    """Everything that a command asks for, apart from the ranks' own options."""

    task: Task
    frontend: FrontendConfig
    monitor: MonitorConfig
    logs: LogSettings

    @property
    def is_server(self) -> bool:
        """Whether it has no end of its own, so that SIGTERM is the normal way to stop it."""
        return isinstance(self.task, ServeTask | ClientTask)


class RankArgs(msgspec.Struct, frozen=True):
    """What a rank and its monitor need of a command. It holds no key and no prompt."""

    options: Options
    monitor: MonitorConfig
    logs: LogSettings
    is_server: bool


class LauncherInfo(msgspec.Struct, frozen=True):
    """What the launcher tells the ranks that it starts, in the environment.

    They read no command line and no --config file, which may have changed since the launcher did.
    """

    rank_args: RankArgs
    layout: Layout
    may_shrink: bool  # Whether --min-ranks was given.
    address: str  # The abstract Unix socket to which their monitors connect.
    secret: str
    restarts: int  # How often ranks have been started before.
    staging_folder: str  # For tensors from a trainer. It does not exist until some arrive.
    frontend_pid: int | None  # Only on host 0.
    model_folder: str | None = None  # On host 0, once earlier ranks have told it to the front end.
    last_served: Layout | None = None  # That of the last ranks that became ready.


class FrontendArgs(msgspec.Struct, frozen=True):
    """What the front-end process is given on its standard input, as one line of JSON."""

    job: Job
    task_fd: int | None  # The listening HTTP socket, or that of a `ClientTask`.
    supervisor: str  # How messages name what it exchanges heartbeats with.
    supervisor_fd: int  # A socket that is connected to that.
    supervisor_pids: list[int]  # What to kill if that freezes. The first is the front end's parent.
    step_timeout: float
