"""Turns the settings that were given in vLLM's terms into Lockstep's own."""

import os
from argparse import ArgumentTypeError, Namespace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from lockstep.cli.shared_flags import MAX_RANKS, PARSER_ADVICE, REASONING_PARSERS
from lockstep.collectives.attention_groups import validate_num_groups
from lockstep.collectives.rank_info import RankInfo

# The keys of --speculative-config that only tune how vLLM makes its drafts.
IGNORED_SPECULATIVE_KEYS = (
    "attention_backend", "disable_by_batch_size", "disable_padded_drafter_batch",
    "draft_sample_method", "draft_tensor_parallel_size", "enforce_eager", "kv_cache_dtype",
    "max_model_len", "moe_backend", "num_speculative_tokens_per_batch_size", "parallel_drafting",
    "prompt_lookup_max", "prompt_lookup_min", "use_local_argmax_reduction",
)  # fmt: skip
MAX_DRAFTS = 16

Config = TypeVar("Config", bound=msgspec.Struct)


class Note(NamedTuple):
    """A line for the log, about flags that do less here than they do in vLLM."""

    text: str
    flags: list[str]


class _SpeculativeConfig(msgspec.Struct):
    method: str = ""
    model: str = ""
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=31)] | None = None
    # vLLM's other ways to accept drafts change the answers.
    rejection_sample_method: Literal["standard", "block"] = "standard"


class _StructuredOutputsConfig(msgspec.Struct):
    disable_any_whitespace: bool | None = None
    reasoning_parser: str = ""
    disable_additional_properties: bool = False
    enable_in_reasoning: bool = False


class _ReasoningConfig(msgspec.Struct):
    reasoning_parser: str = ""
    reasoning_start_str: Literal["", "<think>"] = ""
    reasoning_end_str: Literal["", "</think>"] = ""


class _GenerationConfig(msgspec.Struct, omit_defaults=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    max_new_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


def apply_vllm_settings(arguments: Namespace) -> list[Note]:
    """Set Lockstep's own flags in `arguments` from vLLM's, and return what the log should say.

    Raises ArgumentTypeError for a setting that cannot be honoured.
    """
    vars(arguments).setdefault("ignored_flags", [])
    _apply_speculative_config(arguments)
    _apply_request_configs(arguments)
    _apply_data_parallel_hosts(arguments)
    notes = _multiply_ranks(arguments)
    ignored = sorted(set(arguments.ignored_flags))
    if "--trust-remote-code" in ignored:
        ignored.remove("--trust-remote-code")
        notes.append(Note("a checkpoint's code is never run", ["--trust-remote-code"]))
    if ignored:
        notes.append(Note("ignoring flags that only matter to vLLM", ignored))
    return notes


def _flag(dest: str) -> str:
    return "--" + dest.replace("_", "-")


def _read(
    arguments: Namespace, dest: str, kind: type[Config], ignored_keys: tuple[str, ...] = ()
) -> Config:
    """Check a flag's JSON against `kind`. Any `ignored_keys` in it are noted, and left out."""
    given = {key: value for key, value in getattr(arguments, dest, {}).items() if value is not None}
    arguments.ignored_flags += [f"{_flag(dest)}.{key}" for key in given if key in ignored_keys]
    if unknown := given.keys() - {*kind.__struct_fields__, *ignored_keys}:
        raise ArgumentTypeError(
            f"{_flag(dest)}.{min(unknown)} is not supported. Leave it out: the keys are "
            f"{', '.join(kind.__struct_fields__)}."
        )
    try:
        return msgspec.convert(given, kind, strict=False)
    except msgspec.ValidationError as error:
        raise ArgumentTypeError(f"{_flag(dest)}: {error}. Change it, or leave it out.") from None


def _set(arguments: Namespace, source: str, **settings: Any) -> None:
    """Set the flags that `source` implies, except those that are None."""
    for dest, value in settings.items():
        if value is not None and (given := vars(arguments).setdefault(dest, value)) != value:
            raise ArgumentTypeError(
                f"{source} sets {_flag(dest)} to {value}, but it is also given as {given}. "
                "Give only one of them."
            )


def _apply_speculative_config(arguments: Namespace) -> None:
    source = "--speculative-config"
    config = _read(arguments, "speculative_config", _SpeculativeConfig, IGNORED_SPECULATIVE_KEYS)
    method, model, drafts = config.method, config.model, config.num_speculative_tokens
    if model == (getattr(arguments, "positional_model", None) or arguments.model):
        method, model = method or "mtp", ""
    if method == "dflash" or (not method and "dflash" in model.lower()):
        _set(arguments, source, speculative="dflash", draft_model=model or None)
        _set(arguments, source, dflash_gamma=drafts)
        return
    if (method or model) in ("ngram", "ngram_gpu", "[ngram]"):
        _set(arguments, source, speculative="lookup")
    elif (method == "mtp" or method.endswith("_mtp")) and not model:
        _set(arguments, source, speculative="mtp")
    elif method or model:
        raise ArgumentTypeError(
            f"{source}: Lockstep cannot draft with {' from '.join(filter(None, [method, model]))}. "
            "Use the method ngram, dflash, or mtp without a model, or leave the flag out."
        )
    if (drafts or 0) > MAX_DRAFTS:
        raise ArgumentTypeError(f"{source}: lower num_speculative_tokens to {MAX_DRAFTS} or less.")
    _set(arguments, source, num_drafts=drafts)


def _apply_request_configs(arguments: Namespace) -> None:
    source = "--structured-outputs-config"
    outputs = _read(arguments, "structured_outputs_config", _StructuredOutputsConfig, ("backend",))
    for key in ("disable_additional_properties", "enable_in_reasoning"):
        if getattr(outputs, key):
            raise ArgumentTypeError(f"{source}.{key} can only be false. Leave it out.")
    _set(arguments, source, disable_any_whitespace=outputs.disable_any_whitespace)

    reasoning = _read(arguments, "reasoning_config", _ReasoningConfig)
    for name in filter(None, (outputs.reasoning_parser, reasoning.reasoning_parser)):
        if name not in REASONING_PARSERS:
            raise ArgumentTypeError(f"reasoning_parser {name!r} is not supported. {PARSER_ADVICE}")
        vars(arguments).setdefault("reasoning_parser", name)

    generation = _read(arguments, "override_generation_config", _GenerationConfig)
    arguments.override_generation_config = msgspec.to_builtins(generation)


def _apply_data_parallel_hosts(arguments: Namespace) -> None:
    """Work out the hosts from how many of the data-parallel groups each of them has."""
    groups = getattr(arguments, "data_parallel_size", 1)
    local = getattr(arguments, "data_parallel_size_local", None)
    first = getattr(arguments, "data_parallel_start_rank", None)
    if local is None:
        if first:
            raise ArgumentTypeError("--data-parallel-start-rank needs --data-parallel-size-local")
        return
    if groups % local or (first or 0) % local:
        raise ArgumentTypeError(
            "all hosts must have the same number of ranks, so --data-parallel-size and "
            f"--data-parallel-start-rank must be multiples of --data-parallel-size-local {local}"
        )
    # With one group on a host, that group may itself span hosts, and --nnodes counts them all.
    if local > 1 or "nnodes" not in arguments:
        _set(arguments, "--data-parallel-size-local", nnodes=groups // local)
    if first is not None:
        _set(arguments, "--data-parallel-start-rank", node_rank=first // local)


def _multiply_ranks(arguments: Namespace) -> list[Note]:
    """Start as many ranks as vLLM would use GPUs."""
    data = getattr(arguments, "data_parallel_size", 1)
    pipeline = getattr(arguments, "pipeline_parallel_size", 1)
    groups = data * pipeline
    if groups == 1:
        return []
    flags = [
        _flag(dest)
        for dest in ("data_parallel_size", "pipeline_parallel_size")
        if getattr(arguments, dest, 1) > 1
    ]
    product = groups * getattr(arguments, "tensor_parallel_size", 1)
    ranks = getattr(arguments, "total_ranks", product)
    if not {"total_ranks", "tensor_parallel_size"} & vars(arguments).keys():
        ranks = (
            RankInfo.from_environment().world_size if "LOCAL_WORLD_SIZE" in os.environ else product
        )
    elif "tensor_parallel_size" in arguments and ranks != product:
        raise ArgumentTypeError(
            f"--ranks counts all ranks, so it must be {' times '.join(flags)} times "
            f"--tensor-parallel-size. It is {ranks}, and they give {product}."
        )
    if error := validate_num_groups(data, ranks):
        raise ArgumentTypeError(f"{error} --ranks counts all ranks.")
    if ranks % groups:
        raise ArgumentTypeError(f"--ranks counts all ranks, so it must be a multiple of {groups}")
    if ranks > MAX_RANKS:
        raise ArgumentTypeError(f"{flags[0]} gives {ranks} ranks, and the most is {MAX_RANKS}")
    arguments.ranks = ranks
    text = f"there are no pipeline stages: each of the {ranks} ranks runs every layer"
    return [Note(text, flags[-1:])] if pipeline > 1 else []
