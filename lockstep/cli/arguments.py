"""The command line's subcommands and flags, with their help texts and value parsers."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import get_args

import msgspec

from lockstep import __version__
from lockstep.bench.shapes import SHAPES
from lockstep.config import MonitorConfig
from ranks.options import DEFAULT_MODEL, Drill, DrillKind, Options

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
# The keys of `frontend.tools.TOOL_FORMATS`, which is too slow to import for parsing arguments.
TOOL_CALL_PARSERS = [
    "granite", "glm45", "hermes", "qwen3_coder", "deepseek_v3", "deepseek_v31", "deepseek_v4",
]  # fmt: skip
# The benchmark's suites. The first four can also measure a server that is already running.
SUITES = (
    "speed", "sampling", "latency", "long", "int8", "drafts", "drafters", "placement", "overheads",
    "limit", "prefill", "memory", "crosscheck", "faults",
)  # fmt: skip
DRILL_KINDS = get_args(DrillKind)
MODEL_HELP = f"The model, as a Hugging Face id or a folder (default: {DEFAULT_MODEL})."
VLLM_ONLY_HELP = "This flag changes nothing, and is accepted so that vLLM's command lines work."

# The `add_argument` method of a parser or of an argument group.
AddArgument = Callable[..., object]


def int_range(minimum: int, maximum: int = 2**31 - 1) -> Callable[[str], int]:
    """Return a parser for whole numbers within these bounds, inclusive."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"-?\d{1,19}", text) or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(f"expected a whole number from {minimum} to {maximum}")
        return int(text)

    return parse


def batch_size(text: str) -> int | str:
    try:
        return text if text == "auto" else int_range(1, 4096)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or auto") from None


def float_range(minimum: float, maximum: float) -> Callable[[str], float]:
    """Return a parser for numbers within these bounds, inclusive."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            raise argparse.ArgumentTypeError(f"expected a number from {minimum:g} to {maximum:g}")
        return value

    return parse


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmg]i?|)b?", text.lower())
    if not match or (count := int(float(match[1]) * UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError("expected a size such as 500000000, 500MB or 4GiB")
    return count


def chat_template(text: str) -> str:
    """Return `text` if it is a Jinja template, or else the contents of the file that it names."""
    if "{{" in text or "{%" in text:
        return text
    try:
        return Path(text).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"expected a UTF-8 file or a template: {error}") from None


def api_key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected a key, but it is empty")
    return text.strip()


def drill(text: str) -> Drill:
    match = re.fullmatch(r"(\w+):(\d{1,9}):([1-9]\d{0,8})", text)
    if not match or match[1] not in DRILL_KINDS:
        raise argparse.ArgumentTypeError(
            f"expected KIND:RANK:N, where N counts from 1 and KIND is one of "
            f"{', '.join(DRILL_KINDS)}"
        )
    fields = {"kind": match[1], "rank": int(match[2]), "admission": int(match[3])}
    return msgspec.convert(fields, Drill)


def _add_engine_flags(add: AddArgument) -> None:
    defaults = Options()
    # fmt: off
    add("--ranks", "--tensor-parallel-size", "-tp", type=int_range(1, 1024), metavar="N",
        default=None,
        help="Start this many ranks under torchrun, counting all hosts (default: 1 on each host).")
    add("--enable-expert-parallel", action="store_true",
        help="Experts are always spread over the ranks. " + VLLM_ONLY_HELP)
    add("--revision", help="Load this branch, tag or commit of the model from the hub.")
    add("--download-dir", metavar="DIR",
        help="Keep downloaded files here (default: the Hugging Face cache).")
    add("--device", choices=["auto", "cpu", "cuda"],
        help="Run the model on this kind of device (default: auto).")
    add("--kernels", choices=["auto", "torch", "native", "triton"],
        help="Compute with the PyTorch reference, the native CPU kernels or the Triton GPU kernels "
             "(default: auto).")
    add("--threads", type=int_range(1, 256), metavar="N",
        help="Use this many CPU threads in each rank (default: the cores, divided between the "
             "ranks).")
    add("--dtype", choices=["auto", "bfloat16", "float32"],
        help="Run the model in this data type (default: auto).")
    add("--quantization", "-q", choices=["int8"], help="Quantise the weights as they are loaded.")
    add("--expert-profile", metavar="FILE",
        help="Balance the experts over the ranks by this file, saved from GET /expert-profile.")
    add("--speculative", choices=["auto", "off", "lookup", "mtp", "self", "dflash"],
        help="Choose the method of speculative decoding. The default, auto, uses DFlash if "
             "--draft-model is given, MTP if the checkpoint has an MTP module, and otherwise "
             "prompt lookup.")
    add("--draft-model", metavar="MODEL",
        help="Draft with this DFlash checkpoint, given as a Hugging Face id or a folder.")
    add("--dflash-gamma", type=int_range(1, 31), metavar="N",
        help="Have DFlash draft this many tokens at once (default: the draft model's block_size "
             "minus 1).")
    add("--num-drafts", type=int_range(1, 16), metavar="N",
        help="Verify at most this many drafts for a sequence in one step. If --speculative also "
             "names a method, the server drafts whenever it can, even where that is slower.")
    add("--max-seq-len", "--max-model-len", type=int_range(2), metavar="N",
        help="Limit the prompt and the answer together to this many tokens (default: the model's "
             "limit, or what fits in memory).")
    add("--max-batch-size", "--max-num-seqs", type=batch_size, metavar="N|auto",
        help=f"Run at most this many sequences at once (default: {defaults.max_batch_size}).")
    add("--max-queue-size", type=int_range(0), metavar="N",
        help="Let this many requests wait, and answer any more with status 429 "
             f"(default: {defaults.max_queue_size}).")
    add("--max-prefill-tokens", "--max-num-batched-tokens", type=int_range(1, 2**17), metavar="N",
        help="Process at most this many prompt tokens in one step (default: 1024 on CPU, 8192 on "
             "CUDA).")
    add("--block-size", type=int_range(1, 1024), metavar="N",
        help="Store this many tokens in each KV cache block (default: 16, or 128 for DeepSeek-V4).")
    add("--kv-cache-memory-bytes", type=byte_count, metavar="SIZE",
        help="Give each rank a KV cache of this size (default: 2GiB on CPU, and on a GPU whatever "
             "--gpu-memory-utilization leaves).")
    add("--gpu-memory-utilization", type=float_range(0.01, 1), metavar="FRACTION",
        help="Fit the whole memory plan into this fraction of a GPU's memory, or on CPU of the "
             f"host's (default: {defaults.gpu_memory_utilization}).")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction,
        help="Reuse the KV cache of prefixes that prompts have in common (default: on).")
    add("--shared-memory", action=argparse.BooleanOptionalAction,
        help="Let ranks on one host communicate through shared memory (default: on).")
    add("--enforce-eager", action="store_true", help="Do not capture CUDA graphs.")
    add("--step-timeout", type=float_range(1, 86400), metavar="SECONDS",
        help="Stop the server if a rank takes longer than this to get through a layer "
             f"(default: {defaults.step_timeout:g}).")
    add("--drill", type=drill, action="append", metavar="KIND:RANK:N",
        help="Test the cross-check by causing a real fault on RANK while the Nth request decodes. "
             f"KIND is one of {', '.join(DRILL_KINDS)}. The flag may be repeated.")
    add("--log-level", choices=["debug", "info", "warning", "error"], default="info",
        help="Log messages of this level and above (default: %(default)s).")
    add("--log-format", choices=["text", "json"], default="text",
        help="Write the log as text, or as one JSON object on each line (default: %(default)s).")
    # fmt: on


def _add_operation_flags(add: AddArgument) -> None:
    defaults = MonitorConfig()
    # fmt: off
    add("--nnodes", type=int_range(1, 1024), metavar="N",
        help="Run on this many hosts (default: 1).")
    add("--node-rank", type=int_range(0, 1023), metavar="N",
        help="Give this host's number, counting from 0 (default: 0).")
    add("--master-addr", metavar="HOST", help="Reach host 0 at this name or address.")
    add("--master-port", type=int_range(1, 65535), metavar="PORT",
        help="Use this port of host 0 for the rendezvous (default: 29500).")
    add("--headless", action="store_true",
        help="Only host 0 ever serves the API. " + VLLM_ONLY_HELP)
    add("--join-timeout", type=float_range(1, 86400), metavar="SECONDS",
        help="Wait this long for the other hosts and ranks, and for progress in NCCL's set-up, "
             f"graph capture and the warm-up step (default: {defaults.join_timeout:g}).")
    add("--shutdown-timeout", type=float_range(0, 86400), metavar="SECONDS",
        help="After SIGTERM, give open requests this long to finish "
             f"(default: {defaults.shutdown_timeout:g}).")
    add("--host", default=defaults.host,
        help="Listen on this address, for --port and --probe-port (default: %(default)s).")
    add("--probe-port", type=int_range(1, 65535), metavar="PORT",
        help="Answer the probes /live and /ready on this port, on every host.")
    add("--flight-dir", metavar="DIR",
        help="Write flight records here (default: ~/.local/state/lockstep/flights).")
    add("--flight-tokens", action="store_true",
        help="Put token ids in flight records, which otherwise hold only hashes of them.")
    # fmt: on


def _add_recurrent_flags(add: AddArgument) -> None:
    # fmt: off
    add("--ssm-rollback-mode", choices=["snapshot", "replay"],
        help="Choose how rejected drafts are undone. The default, snapshot, saves the state after "
             "each draft, while replay runs the accepted tokens again.")
    add("--ssm-h-dtype", choices=["f32", "f16-pool"],
        help="Store the recurrent state in this type. f16-pool halves its size, but loses "
             "precision (default: f32).")
    add("--ssm-cache-slots", type=int_range(0, 65536), metavar="N",
        help="Keep this many state snapshots for the prefix cache "
             f"(default: {Options().ssm_cache_slots}).")
    add("--ssm-decode-ring-slots", type=int_range(0, 1024), metavar="N",
        help="Keep exactly this many states of each sequence, for --content-loop-watchdog to "
             "rewind to (default: 8, or as many as fit).")
    # fmt: on


def _add_request_flags(add: AddArgument) -> None:
    # fmt: off
    add("--content-loop-watchdog", action=argparse.BooleanOptionalAction,
        help="Rewind or end an answer that keeps repeating itself (default: off).")
    add("--served-model-name", nargs="+", metavar="NAME",
        help="Let clients ask for the model by these names (default: MODEL).")
    add("--chat-template", type=chat_template, metavar="FILE",
        help="Use this Jinja chat template, given as a file or as the text itself.")
    add("--tool-call-parser", choices=TOOL_CALL_PARSERS,
        help="Parse tool calls in this format (default: that of the model's family).")
    add("--enable-auto-tool-choice", action="store_true",
        help="Automatic tool choice is always on. " + VLLM_ONLY_HELP)
    add("--reasoning-parser", choices=["glm45", "deepseek_r1", "qwen3", "none"],
        help="Every choice but none returns the text between <think> and </think> as reasoning "
             "(default: on if the tokenizer has those tokens).")
    add("--force-greedy", action="store_true", help="Run every request at temperature 0.")
    # fmt: on


def _shared_flags() -> argparse.ArgumentParser:
    """Return a parent parser with the flags that `serve`, `plan` and `generate` have in common."""
    # A flag that is not given stays out of the namespace, so its config field keeps its default.
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    _add_engine_flags(parser.add_argument_group("engine").add_argument)
    _add_operation_flags(parser.add_argument_group("hosts and operation").add_argument)
    _add_recurrent_flags(parser.add_argument_group("recurrent layers").add_argument)
    _add_request_flags(parser.add_argument_group("requests").add_argument)
    return parser


def _add_model_arguments(add: AddArgument) -> None:
    add("positional_model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add("--model", default=DEFAULT_MODEL, help="This is another way to give MODEL.")


def _add_serve_arguments(add: AddArgument) -> None:
    _add_model_arguments(add)
    # fmt: off
    add("--api-key", type=api_key, nargs="+", metavar="KEY",
        help="Require clients to send one of these keys (default: the value of LOCKSTEP_API_KEY or "
             "VLLM_API_KEY, if set).")
    add("--port", type=int_range(0, 65535), default=8000,
        help="Serve the API on this port. 0 takes any free port (default: %(default)s).")
    # fmt: on


def _add_plan_arguments(add: AddArgument) -> None:
    _add_model_arguments(add)
    # fmt: off
    add("--device-memory", type=byte_count, metavar="SIZE",
        help="Plan for empty GPUs with this much memory each, instead of for this machine.")
    # fmt: on
    add("--json", action="store_true", help="Print the plan as JSON.")
    # These two are ignored. They are accepted so that a command line for `serve` works unchanged.
    add("--port", help=argparse.SUPPRESS)
    add("--api-key", nargs="+", help=argparse.SUPPRESS)


def _add_generate_arguments(add: AddArgument) -> None:
    # fmt: off
    add("prompt", nargs="?", metavar="PROMPT", help="The text to answer.")
    add("--input", "-i", metavar="FILE",
        help="Run the requests in this file, which is in OpenAI's batch format.")
    add("--output", "-o", metavar="FILE",
        help="Write the results of --input to this file. An unfinished file is resumed.")
    add("--retry-errors", action="store_true",
        help="Run the requests again whose records in --output are errors.")
    add("--model", default=DEFAULT_MODEL, help=MODEL_HELP)
    add("--raw", action="store_true", help="Continue the text, instead of answering it as a chat.")
    add("--max-tokens", type=int_range(1), metavar="N",
        help="Generate at most this many tokens (default: until the model stops).")
    add("--temperature", type=float_range(0, 2), help="Sample at this temperature (default: 0).")
    add("--seed", type=int_range(-(2**63), 2**63 - 1),
        help="Sample with this seed (default: a random one).")
    # fmt: on


def _add_explain_arguments(add: AddArgument) -> None:
    # fmt: off
    add("records", nargs="*", type=Path, metavar="PATH",
        help="Flight records, or folders of them (default: ~/.local/state/lockstep/flights).")
    # fmt: on


def _add_bench_arguments(add: AddArgument) -> None:
    # fmt: off
    add("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=MODEL_HELP)
    add("--url", help="Measure the server that is running at this URL, instead of starting one.")
    add("--llama-bin", type=Path, metavar="DIR",
        help="Compare with llama.cpp, whose llama-bench and llama-batched-bench are in DIR.")
    add("--gguf", type=Path, metavar="FILE", help="Give llama.cpp this file of the same weights.")
    add("--threads", type=int_range(1, 256), metavar="N",
        help="Use this many CPU threads, over all ranks together (default: one for each core).")
    add("--gguf-q8", type=Path, metavar="FILE",
        help="For the int8 suite, give llama.cpp this file of the same weights in Q8_0.")
    add("--suite", choices=SUITES, nargs="+", default=list(SUITES[:3]), metavar="NAME",
        help=f"Run these suites, out of {', '.join(SUITES)} (default: the first three).")
    add("--json", type=Path, metavar="FILE", help="Write the figures of every run to this file.")
    add("--plot", type=Path, metavar="FILE",
        help="Draw the latency suite's results in this .svg, .png or .pdf file.")
    add("--random", choices=SHAPES,
        help="Instead of MODEL, measure this family with its real layer sizes and random weights.")
    add("--fp8", action="store_true",
        help="Store the weights of --random as published FP8 checkpoints do.")
    add("--runs", type=int_range(1, 100), default=5, metavar="N",
        help="Repeat each measurement this many times (default: %(default)s).")
    # fmt: on


def build_parser() -> argparse.ArgumentParser:
    """Return the parser for `lockstep` and all its subcommands."""
    parser = argparse.ArgumentParser(
        "lockstep", description="Serve mixture-of-experts models on ranks that check each other."
    )
    parser.add_argument("--version", action="version", version=f"lockstep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, shared_flags: bool = True) -> AddArgument:
        parents = [_shared_flags()] if shared_flags else []
        return commands.add_parser(
            name, parents=parents, help=summary, description=summary, allow_abbrev=False
        ).add_argument

    _add_serve_arguments(command("serve", "Serve a model over OpenAI's HTTP API."))
    _add_plan_arguments(command("plan", "Show whether a model fits, and where its memory goes."))
    _add_generate_arguments(command("generate", "Answer one prompt, or a file of requests."))
    summary = "Compare flight records, and name the first step and rank that differ."
    _add_explain_arguments(command("explain", summary, shared_flags=False))
    summary = "Measure speed and memory through HTTP, and compare them with llama.cpp's."
    _add_bench_arguments(command("bench", summary, shared_flags=False))
    return parser


def options_from(arguments: argparse.Namespace) -> Options:
    """Return the ranks' options. Each field is filled from the flag of the same name."""
    model = getattr(arguments, "positional_model", None) or arguments.model
    return msgspec.convert(vars(arguments) | {"model": model}, Options)
