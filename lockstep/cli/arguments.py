"""The command line's subcommands, and the flags that belong to only one of them."""

import argparse
from pathlib import Path

import msgspec

from lockstep import __version__
from lockstep.bench.shapes import SHAPES
from lockstep.cli.command_parser import CommandParser, ShortErrorParser
from lockstep.cli.shared_flags import AddArgument, shared_flags
from lockstep.cli.values import api_key, byte_count, float_range, int_range
from lockstep.ranks.cost.devices import CARDS
from lockstep.ranks.options import DEFAULT_MODEL, Options

# The benchmark's suites. The first four can also measure a server that is already running.
SUITES = (
    "speed", "sampling", "latency", "long", "int8", "drafts", "drafters", "placement", "overheads",
    "limit", "prefill", "memory", "crosscheck", "faults", "scrape", "front-end", "isolation",
    "quantized", "kv-cache", "peers", "groups", "group-faults", "model-faults", "tolerances",
    "scale", "resume", "restarts", "weight-updates", "python", "receipts", "width",
)  # fmt: skip
# The weight formats that the limit suite can measure.
BENCH_FORMATS = ("stored", "int8", "int4", "fp8", "mxfp4", "nvfp4")
MODEL_HELP = f"The model, as a Hugging Face id or a folder (default: {DEFAULT_MODEL})."


def _add_model_arguments(add: AddArgument) -> None:
    add("positional_model", nargs="?", metavar="MODEL", help=MODEL_HELP)
    add("--model", default=DEFAULT_MODEL, help="This is another way to give MODEL.")


def _add_serve_arguments(add: AddArgument) -> None:
    _add_model_arguments(add)
    # fmt: off
    add("--api-key", type=api_key, nargs="+", metavar="KEY",
        help="Require clients to send one of these keys (default: the value of LOCKSTEP_API_KEY or "
             "VLLM_API_KEY, if set).")
    add("--api-key-file", type=Path, metavar="FILE",
        help="Read the keys from this TOML file, which gives each a label, a weight and its "
             "highest priority.")
    add("--admin-key", type=api_key, metavar="KEY",
        help="Require this key for the routes that control the server (default: the value of "
             "LOCKSTEP_ADMIN_KEY, or else the only API key).")
    add("--port", type=int_range(0, 65535), default=8000,
        help="Serve the API on this port. 0 takes any free port (default: %(default)s).")
    # fmt: on


def _add_plan_arguments(add: AddArgument) -> None:
    _add_model_arguments(add)
    # fmt: off
    add("--device-memory", type=byte_count, metavar="SIZE",
        help="Plan for empty GPUs with this much memory each, instead of for this machine.")
    add("--card", type=str.upper, choices=CARDS, metavar="NAME",
        help="Plan for empty GPUs of this kind, and rank the numbers of attention groups by their "
             f"caches and predicted rates. The names are {', '.join(CARDS)}.")
    # fmt: on
    add("--json", action="store_true", help="Print the plan as JSON.")
    # These are ignored. They are accepted so that a command line for `serve` works unchanged.
    add("--port", help=argparse.SUPPRESS)
    add("--api-key", nargs="+", help=argparse.SUPPRESS)
    add("--api-key-file", help=argparse.SUPPRESS)
    add("--admin-key", help=argparse.SUPPRESS)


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


def _add_verify_arguments(add: AddArgument) -> None:
    # fmt: off
    add("file", type=Path, metavar="FILE",
        help="Receipts, or replies or a batch job's results that hold them, as JSON.")
    add("--model", help="The model, as a Hugging Face id or a folder (default: the receipt's).")
    # fmt: on


def _add_explain_arguments(add: AddArgument) -> None:
    # fmt: off
    add("records", nargs="*", type=Path, metavar="PATH",
        help="Flight records, or folders of them (default: ~/.local/state/lockstep/flights).")
    # fmt: on


def _add_check_arguments(add: AddArgument) -> None:
    # fmt: off
    add("--device", choices=("auto", "cpu", "cuda"), default="auto",
        help="Check this kind of device. auto takes CUDA if there is a GPU (default: auto).")
    add("--ranks", type=int_range(1, 64), metavar="N",
        help="Use this many ranks (default: one for each GPU, or two on a CPU).")
    add("--timeout", type=float_range(1, 86400), default=900, metavar="SECONDS",
        help="Report a hang after this long (default: %(default)s).")
    # fmt: on


def _add_bench_arguments(add: AddArgument) -> None:
    # fmt: off
    add("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=MODEL_HELP)
    add("--url", help="Measure the server that is running at this URL, instead of starting one.")
    add("--api-key", type=api_key, metavar="KEY",
        help="Send this key to the server at --url (default: the value of LOCKSTEP_API_KEY or "
             "VLLM_API_KEY, if set).")
    add("--llama-bin", type=Path, metavar="DIR",
        help="Compare with llama.cpp, whose llama-bench and llama-batched-bench are in DIR.")
    add("--ik-bin", type=Path, metavar="DIR",
        help="For the peers, long and width suites, compare with ik_llama.cpp, whose llama-bench "
             "and llama-batched-bench are in DIR.")
    add("--vllm", type=Path, metavar="VENV",
        help="Compare with this virtual environment's vLLM, in the peers or front-end suite.")
    add("--gguf", type=Path, metavar="FILE",
        help="Give llama.cpp and ik_llama.cpp this file of the same weights.")
    add("--threads", type=int_range(1, 256), metavar="N",
        help="Use this many CPU threads, over all ranks together (default: one for each core).")
    add("--gguf-q8", type=Path, metavar="FILE",
        help="Give llama.cpp and ik_llama.cpp this file of the same weights in Q8_0.")
    add("--gguf-q4", type=Path, metavar="FILE",
        help="Give ik_llama.cpp this file of the same weights in Q4_0.")
    add("--formats", choices=BENCH_FORMATS, nargs="+", metavar="NAME",
        help=f"Measure these weight formats, out of {', '.join(BENCH_FORMATS)} (default: stored in "
             "the limit suite, and all in the tolerances suite).")
    add("--contexts", type=int_range(1, 1 << 20), nargs="+", default=[5120], metavar="N",
        help="Give the long suite's prompts these numbers of tokens (default: 5120).")
    add("--packed-dir", type=Path, metavar="DIR",
        help="Keep the copies that --formats packs in DIR, and use those that are there already.")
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
    parser = ShortErrorParser(
        "lockstep", description="Serve mixture-of-experts models on ranks that check each other."
    )
    parser.add_argument("--version", action="version", version=f"lockstep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=CommandParser)

    def command(name: str, summary: str, runs_model: bool = True) -> AddArgument:
        parents = [shared_flags()] if runs_model else []
        return commands.add_parser(
            name, parents=parents, help=summary, description=summary, allow_abbrev=False
        ).add_argument

    _add_serve_arguments(command("serve", "Serve a model over OpenAI's HTTP API."))
    _add_plan_arguments(command("plan", "Show whether a model fits, and where its memory goes."))
    _add_generate_arguments(command("generate", "Answer one prompt, or a file of requests."))
    _add_verify_arguments(command("verify", "Compute answers again, and check their receipts."))
    summary = "Test this host's devices with tiny random models, and time their kernels."
    _add_check_arguments(command("check", summary, runs_model=False))
    summary = "Compare flight records, and name the first step and rank that differ."
    _add_explain_arguments(command("explain", summary, runs_model=False))
    summary = "Measure speed and memory through HTTP, and compare them with other engines'."
    _add_bench_arguments(command("bench", summary, runs_model=False))
    return parser


def options_from(arguments: argparse.Namespace) -> Options:
    """Return the ranks' options. Each field is filled from the flag of the same name."""
    model = getattr(arguments, "positional_model", None) or arguments.model
    return msgspec.convert(vars(arguments) | {"model": model}, Options)
