"""The command line's grammar."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path

import msgspec

from lockstep import __version__
from lockstep.bench.shapes import SHAPES
from lockstep.config import Oversight
from ranks.options import DEFAULT_MODEL, Drill, Options

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
TOOL_FORMATS = [
    "granite", "glm45", "hermes", "qwen3_coder", "deepseek_v3", "deepseek_v31", "deepseek_v4",
]  # fmt: skip
# The first four can measure a server that is running already.
SUITES = (
    "speed", "sampling", "latency", "long", "int8", "drafts", "drafters", "placement", "overheads",
    "limit", "prefill", "memory",
)  # fmt: skip
MODEL_HELP = f"a hub id or a folder (default: {DEFAULT_MODEL})"


def whole(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?\d{1,19}", text) or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} to {most}")
        return int(text)

    return parse


def batch_size(text: str) -> int | str:
    try:
        return text if text == "auto" else whole(1, 4096)(text)
    except argparse.ArgumentTypeError as error:
        raise argparse.ArgumentTypeError(f"{error}, or auto") from None


def number(least: float, most: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"expected a number from {least:g} to {most:g}")
        return value

    return parse


def byte_count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmg]i?|)b?", text.lower())
    if not match or (count := int(float(match[1]) * UNITS[match[2]])) < 1:
        raise argparse.ArgumentTypeError("expected a size such as 500000000, 500MB or 4GiB")
    return count


def template(text: str) -> str:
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
    match = re.fullmatch(r"(token|accept|state):(\d{1,9}):([1-9]\d{0,8})", text)
    if not match:
        raise argparse.ArgumentTypeError(
            "expected KIND:RANK:N, where KIND is token, accept or state, and N counts from 1"
        )
    fields = {"kind": match[1], "rank": int(match[2]), "admission": int(match[3])}
    return msgspec.convert(fields, Drill)


def _engine_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    add = parser.add_argument_group("engine").add_argument
    flag, usual = argparse.BooleanOptionalAction, Options()
    # fmt: off
    add("--ranks", "--tensor-parallel-size", "-tp", type=whole(1, 1024), metavar="N", default=None,
        help="start this many ranks under torchrun, on all hosts together (default: 1 on each)")
    add("--enable-expert-parallel", action="store_true", help="always on; accepted as in vLLM")
    add("--revision", help="the hub's branch, tag or commit")
    add("--download-dir", metavar="DIR", help="where hub files are kept (default: the hub's cache)")
    add("--device", choices=["auto", "cpu", "cuda"])
    add("--kernels", choices=["auto", "torch", "native", "triton"])
    add("--threads", type=whole(1, 256), metavar="N",
        help="for each rank (default: the cores, divided between the ranks)")
    add("--dtype", choices=["auto", "bfloat16", "float32"])
    add("--quantization", "-q", choices=["int8"], help="quantise the weights as they are loaded")
    add("--expert-profile", metavar="FILE", help="place the experts by this saved /expert-profile")
    add("--speculative", choices=["auto", "off", "lookup", "mtp", "self", "dflash"],
        help="auto is DFlash with --draft-model, MTP where the checkpoint has a head, else lookup")
    add("--draft-model", metavar="MODEL", help="a DFlash checkpoint, as a hub id or a folder")
    add("--dflash-gamma", type=whole(1, 31), metavar="N",
        help="drafts in a block (default: the draft model's block_size, less one)")
    add("--num-drafts", type=whole(1, 16), metavar="N",
        help="at most this many in a step; with a named method, draft whenever possible")
    add("--max-seq-len", "--max-model-len", type=whole(2), metavar="N",
        help="prompt and answer together (default: the model's, or what fits)")
    add("--max-batch-size", "--max-num-seqs", type=batch_size, metavar="N|auto",
        help=f"sequences running at once (default: {usual.max_batch_size})")
    add("--max-queue-size", type=whole(0), metavar="N",
        help=f"requests waiting; more get a 429 (default: {usual.max_queue_size})")
    add("--max-prefill-tokens", "--max-num-batched-tokens", type=whole(1, 2**17), metavar="N",
        help="prompt rows in one step (default: 1024 on CPU, 8192 on CUDA)")
    add("--block-size", type=whole(1, 1024), metavar="N",
        help="tokens in a KV block (default: 16, or 128 for DeepSeek-V4)")
    add("--kv-cache-memory-bytes", type=byte_count, metavar="SIZE",
        help="for each rank (default: 2GiB on CPU, what is left of a card's share)")
    add("--gpu-memory-utilization", type=number(0.01, 1), metavar="SHARE",
        help=f"of a card or a host, for all of the plan (default: {usual.gpu_memory_utilization})")
    add("--enable-prefix-caching", action=flag, help="reuse shared prefixes (default: on)")
    add("--shared-memory", action=flag, help="between ranks on one host (default: on)")
    add("--enforce-eager", action="store_true", help="do not capture CUDA graphs")
    add("--step-timeout", type=number(1, 86400), metavar="SECONDS",
        help=f"longest time without a layer's progress (default: {usual.step_timeout:g})")
    add("--drill", type=drill, action="append", metavar="KIND:RANK:N",
        help="make a real fault on RANK while the Nth request decodes; may be repeated")
    add("--log-level", choices=["debug", "info", "warning", "error"], default="info")
    add("--log-format", choices=["text", "json"], default="text")

    add = parser.add_argument_group("hosts and operation").add_argument
    oversight = Oversight()
    add("--nnodes", type=whole(1, 1024), metavar="N", help="hosts (default: 1)")
    add("--node-rank", type=whole(0, 1023), metavar="N", help="this host's number, from 0")
    add("--master-addr", metavar="HOST", help="host 0's name or address")
    add("--master-port", type=whole(1, 65535), metavar="PORT", help="(default: 29500)")
    add("--headless", action="store_true", help="implied by --node-rank; accepted as in vLLM")
    add("--join-timeout", type=number(1, 86400), metavar="SECONDS",
        help=f"longest wait for the other hosts and ranks (default: {oversight.join_timeout:g})")
    add("--shutdown-timeout", type=number(0, 86400), metavar="SECONDS",
        help=f"for open requests after SIGTERM (default: {oversight.shutdown_timeout:g})")
    add("--host", default=oversight.host, help="for --port and --probe-port (default: %(default)s)")
    add("--probe-port", type=whole(1, 65535), metavar="PORT",
        help="answer /live and /ready there, on every host")
    add("--flight-dir", metavar="DIR",
        help="for flight records (default: ~/.local/state/lockstep/flights)")
    add("--flight-tokens", action="store_true", help="put token ids in flight records")

    add = parser.add_argument_group("recurrent layers").add_argument
    add("--ssm-rollback-mode", choices=["snapshot", "replay"],
        help="undo rejected drafts from a state for each, or by running the rest again")
    add("--ssm-h-dtype", choices=["f32", "f16-pool"],
        help="f16-pool halves the stored state, and is lossy")
    add("--ssm-cache-slots", type=whole(0, 65536), metavar="N",
        help=f"states kept for prefix-cache hits (default: {usual.ssm_cache_slots})")
    add("--ssm-decode-ring-slots", type=whole(0, 1024), metavar="N",
        help="pin the states kept for the watchdog, for each sequence (default: 8, or what fits)")

    add = parser.add_argument_group("requests").add_argument
    add("--content-loop-watchdog", action=flag,
        help="rewind or end an answer that repeats itself (default: off)")
    add("--served-model-name", nargs="+", metavar="NAME", help="for clients (default: MODEL)")
    add("--chat-template", type=template, metavar="FILE", help="a Jinja file, or the text itself")
    add("--tool-call-parser", choices=TOOL_FORMATS, help="(default: the family's)")
    add("--enable-auto-tool-choice", action="store_true", help="always on; accepted as in vLLM")
    add("--reasoning-parser", choices=["glm45", "deepseek_r1", "qwen3", "none"],
        help="each means <think> tokens (default: on where the tokenizer has them)")
    add("--force-greedy", action="store_true", help="treat every request as temperature 0")
    # fmt: on
    return parser


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lockstep", description="Serve mixture-of-experts models on ranks that check each other."
    )
    parser.add_argument("--version", action="version", version=f"lockstep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, engine: bool) -> Callable[..., object]:
        parents = [_engine_options()] if engine else []
        return commands.add_parser(
            name, parents=parents, help=text, description=text, allow_abbrev=False
        ).add_argument

    add = command("serve", "Serve a model over OpenAI's HTTP API.", engine=True)
    add("positional_model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add("--model", default=DEFAULT_MODEL, help="the same as MODEL")
    add(
        "--api-key",
        type=api_key,
        nargs="+",
        metavar="KEY",
        help="also from LOCKSTEP_API_KEY or VLLM_API_KEY",
    )
    add("--port", type=whole(0, 65535), default=8000, help="0 takes a free one (default: 8000)")

    add = command("plan", "Show whether a model fits, and where its memory goes.", engine=True)
    add("positional_model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add("--model", default=DEFAULT_MODEL, help="the same as MODEL")
    add("--device-memory", type=byte_count, metavar="SIZE", help="plan for empty cards this large")
    add("--json", action="store_true", help="print the plan as JSON")
    for name in ("--port", "--api-key"):  # So that a line for `serve` works unchanged.
        add(name, nargs="+" if name == "--api-key" else None, help=argparse.SUPPRESS)

    add = command("generate", "Answer one prompt, or a file of requests.", engine=True)
    add("prompt", nargs="?", metavar="PROMPT")
    add("--input", "-i", metavar="FILE", help="requests in OpenAI's batch format")
    add("--output", "-o", metavar="FILE", help="their results; an unfinished one is resumed")
    add("--model", default=DEFAULT_MODEL, help=MODEL_HELP)
    add("--raw", action="store_true", help="continue the text instead of answering it as a chat")
    add("--max-tokens", type=whole(1), metavar="N", help="(default: until the model stops)")
    add("--temperature", type=number(0, 2), help="(default: 0)")
    add("--seed", type=whole(-(2**63), 2**63 - 1))

    add = command("explain", "Name the first step and rank that differ in flight records.", False)
    add("records", nargs="*", type=Path, metavar="PATH", help="files, or folders of them")

    add = command("bench", "Measure speed and memory through HTTP, beside llama.cpp.", engine=False)
    add("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=MODEL_HELP)
    add("--url", help="measure this running server instead of starting any")
    add("--llama-bin", type=Path, metavar="DIR", help="holds llama-bench and llama-batched-bench")
    add("--gguf", type=Path, metavar="FILE", help="the same weights, for llama.cpp")
    add("--threads", type=whole(1, 256), metavar="N", help="in all (default: the cores)")
    add("--gguf-q8", type=Path, metavar="FILE", help="and as Q8_0, for the int8 suite")
    add(
        "--suite",
        choices=SUITES,
        nargs="+",
        default=list(SUITES[:3]),
        metavar="NAME",
        help=f"of {', '.join(SUITES)} (default: the first three)",
    )
    add("--json", type=Path, metavar="FILE", help="write every run's figures there")
    add("--plot", type=Path, metavar="FILE", help="draw the latency suite there (.svg, .png, .pdf)")
    add(
        "--random",
        choices=SHAPES,
        help="in place of MODEL, that family with real widths and random weights",
    )
    add("--fp8", action="store_true", help="store the random weights as the hub's FP8 models do")
    add("--runs", type=whole(1, 100), default=5, metavar="N", help="(default: 5)")
    return parser


def options_from(arguments: argparse.Namespace) -> Options:
    model = getattr(arguments, "positional_model", None) or arguments.model
    return msgspec.convert(vars(arguments) | {"model": model}, Options)
