"""The flags that `serve`, `plan` and `generate` have in common, with their help texts."""

import argparse
from collections.abc import Callable
from typing import Any

from lockstep.cli.actions import JoinAction, JsonAction, RanksAction
from lockstep.cli.command_parser import CommandParser
from lockstep.cli.values import (
    DRILL_KINDS,
    batch_size,
    byte_count,
    chat_template,
    context_length,
    drill,
    float_range,
    int_range,
    one_of,
    origins,
    token_count,
    url_paths,
)
from lockstep.cli.vllm_flags import add_ignored_flags
from lockstep.config import MonitorConfig
from lockstep.ranks.options import Options

MAX_RANKS = 1024
# The keys of `frontend.tools.TOOL_FORMATS`, which is too slow to import for parsing arguments.
TOOL_CALL_PARSERS = [
    "granite", "glm45", "glm47", "hermes", "qwen3_coder", "deepseek_v3", "deepseek_v31",
    "deepseek_v32", "deepseek_v4", "kimi_k2", "llama3_json", "minimax_m2", "mistral", "mistral_v11",
    "mistral_v13", "nemotron_json", "openai", "hy_v3", "hy_v4",
]  # fmt: skip
TOOL_CALL_ALIASES = {
    "qwen3_xml": "qwen3_coder",
    "qwen3_json": "hermes",
    "granite4": "hermes",
    "mimo": "qwen3_coder",
}
# These are vLLM's names. All but the last three mean reasoning between <think> and </think>.
REASONING_PARSERS = [
    "deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "ernie45", "glm45", "glm47",
    "holo2", "hy_v3", "hy_v4", "kimi_k2", "ling3", "mimo", "minimax_m2", "nemotron_v3", "olmo3",
    "poolside_v1", "qwen3", "step3", "step3p5", "step5", "minimax_m2_append_think", "mistral",
    "openai_gptoss", "none",
]  # fmt: skip

PARSER_ADVICE = "Leave the flag out, and the format is chosen to suit the model."
DTYPE_ADVICE = "Leave the flag out: a float16 checkpoint runs in bfloat16."
QUANTIZATION_ADVICE = "Leave the flag out: a quantised checkpoint is recognised by its config."
KV_DTYPE_ADVICE = "Use fp8, which is E4M3, or leave the flag out."
KV_DTYPES = ["auto", "bfloat16", "fp8"]
KV_DTYPE_ALIASES = {"fp8_e4m3": "fp8", "fp8_ds_mla": "fp8"}
TOKENIZER_MODES = ["auto", "hf", "slow", "deepseek_v32", "deepseek_v4"]
TOKENIZER_ADVICE = "Use a checkpoint with tokenizer.json, and leave the flag out."
GENERATION_CONFIG_ADVICE = "Give other defaults with --override-generation-config."
LOGPROBS_ADVICE = "Lockstep reports no logits."
VLLM_ONLY_HELP = "This flag changes nothing, and is accepted so that vLLM's command lines work."

# The `add_argument` method of a parser or of an argument group.
AddArgument = Callable[..., object]


def _choice(
    choices: list[str], advice: str, aliases: dict[str, str] | None = None
) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a flag that takes fewer values than vLLM's."""
    return {"choices": choices, "type": one_of(choices, advice, aliases)}


def _add_engine_flags(add: AddArgument) -> None:
    defaults = Options()
    # fmt: off
    add("--config", metavar="FILE",
        help="Read flags from this YAML file. Those on the command line take precedence.")
    add("--ranks", "--tensor-parallel-size", "-tp", type=int_range(1, MAX_RANKS), metavar="N",
        action=RanksAction, default=None,
        help="Start this many ranks under torchrun, counting all hosts (default: 1 on each host).")
    add("--data-parallel-size", type=int_range(1, MAX_RANKS), metavar="N",
        help="Divide the ranks into this many attention groups, each with its own sequences and KV "
             "cache (default: 1). With -tp, a group has that many ranks. Its short form is -dp.")
    add("--attention-replicas", type=int_range(1, MAX_RANKS), metavar="N",
        help="Keep this many copies of attention and its cache in each group, which check each "
             "other. The group's ranks share out the heads of each (default: 1).")
    add("--expert-return", choices=["auto", "all-reduce", "routed"],
        help="Between attention groups, bring the experts' outputs back as sums or one by one "
             "(default: auto, which is routed in the steps where that is predicted to pay).")
    add("--enable-dbo", action=argparse.BooleanOptionalAction,
        help="Between attention groups on GPUs, run a step as two halves, of which one computes "
             "while the other's rows travel (default: where that is predicted to pay).")
    add("--pipeline-parallel-size", type=int_range(1, MAX_RANKS), metavar="N",
        help="Multiply the ranks of each attention group. Each still runs every layer. Its short "
             "form is -pp.")
    add("--enable-expert-parallel", action="store_true",
        help="Experts are always spread over the ranks. " + VLLM_ONLY_HELP)
    add("--revision", help="Load this branch, tag or commit of the model from the hub.")
    add("--hf-overrides", action=JsonAction,
        help="Change these keys of the model's config.json, such as its RoPE scaling.")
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
    add("--dtype", **_choice(["auto", "bfloat16", "float32"], DTYPE_ADVICE, {"float": "float32"}),
        help="Run the model in this data type (default: auto).")
    add("--quantization", "-q", **_choice(["int8", "int4"], QUANTIZATION_ADVICE),
        help="Quantise the weights as they are loaded.")
    add("--expert-profile", metavar="FILE",
        help="Balance the experts over the ranks by this file, saved from GET /expert-profile.")
    add("--num-redundant-experts", type=int_range(0, 4096), metavar="N",
        help="In each layer, place this many extra copies of the profile's busiest experts "
             "(default: 0).")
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
    add("--speculative-config", action=JsonAction,
        help="Set the method, the draft model and the number of drafts as vLLM does, with the keys "
             "method, model and num_speculative_tokens.")
    add("--max-seq-len", "--max-model-len", type=context_length, metavar="N|auto",
        help="Limit the prompt and the answer together to this many tokens (default: the model's "
             "limit, or what fits in memory).")
    add("--max-batch-size", "--max-num-seqs", type=batch_size, metavar="N|auto",
        help=f"Run at most this many sequences at once (default: {defaults.max_batch_size}).")
    add("--max-queue-size", type=int_range(0), metavar="N",
        help="Let this many requests wait, and answer any more with status 429 "
             f"(default: {defaults.max_queue_size}).")
    add("--max-prefill-tokens", "--max-num-batched-tokens", type=token_count(1, 2**17), metavar="N",
        help="Process at most this many prompt tokens in one step (default: 1024 on CPU, 8192 on "
             "CUDA).")
    add("--long-prefill-token-threshold", type=token_count(0), metavar="N",
        help="Process at most this many tokens of any one prompt in a step (default: 0, which is "
             "no limit).")
    add("--async-scheduling", action=argparse.BooleanOptionalAction,
        help="Launch each step before the last one has ended, so that the device never waits for "
             "the host (default: on for GPUs).")
    add("--scheduling-policy", choices=["fair", "priority", "fcfs"],
        help="With fair, the default, tenants share the server within each priority. With "
             "priority, requests run by priority and then by arrival. With fcfs they run by "
             "arrival, and one that has a priority is refused.")
    add("--block-size", type=int_range(1, 1024), metavar="N",
        help="Store this many tokens in each KV cache block (default: 16, or 128 for DeepSeek-V4).")
    add("--kv-cache-dtype", **_choice(KV_DTYPES, KV_DTYPE_ADVICE, KV_DTYPE_ALIASES),
        help="Keep the KV cache in the model's data type (auto or bfloat16), or in FP8.")
    add("--kv-cache-memory-bytes", type=byte_count, metavar="SIZE",
        help="Give each rank a KV cache of this size (default: 2GiB on CPU, and on a GPU whatever "
             "--gpu-memory-utilization leaves).")
    add("--gpu-memory-utilization", type=float_range(0.01, 1), metavar="FRACTION",
        help="Fit the whole memory plan into this fraction of a GPU's memory, or on CPU of the "
             f"host's (default: {defaults.gpu_memory_utilization}).")
    add("--adaptive-prefill", action=argparse.BooleanOptionalAction,
        help="Size prompt chunks by measured time, so that other streams stay smooth "
             "(default: on).")
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction,
        help="Reuse the KV cache of prefixes that prompts have in common (default: on).")
    add("--numa-bind", action=argparse.BooleanOptionalAction,
        help="Keep each rank to its own cores, or to the NUMA node of its GPU (default: on for "
             "CPUs on several nodes).")
    add("--shared-memory", action=argparse.BooleanOptionalAction,
        help="Let ranks on one host communicate through shared memory (default: on).")
    add("--enforce-eager", action=argparse.BooleanOptionalAction,
        help="Do not capture CUDA graphs (default: off).")
    add("--step-timeout", type=float_range(1, 86400), metavar="SECONDS",
        help="Stop the server if a rank takes longer than this to get through a layer "
             f"(default: {defaults.step_timeout:g}).")
    add("--drill", type=drill, action="append", metavar="KIND:RANK:N",
        help="Test the cross-check by causing a real fault on RANK while the Nth request decodes. "
             f"KIND is one of {', '.join(DRILL_KINDS)}. The flag may be repeated.")
    add("--logprobs-mode", **_choice(["raw_logprobs", "processed_logprobs"], LOGPROBS_ADVICE),
        help="Report the model's own log-probabilities, which is the default, or those that tokens "
             "are drawn by.")
    add("--enable-return-routed-experts", action=argparse.BooleanOptionalAction,
        help="Return the experts that each token was routed to (default: off).")
    add("--enable-weight-updates", action=argparse.BooleanOptionalAction,
        help="Let clients change the weights, pause the server and put it to sleep (default: off).")
    add("--log-level", type=str.lower, choices=["debug", "info", "warning", "error"],
        default="info",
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
    add("--data-parallel-size-local", type=int_range(1, MAX_RANKS), metavar="N",
        help="Set --nnodes as vLLM does, to --data-parallel-size divided by N.")
    add("--data-parallel-start-rank", type=int_range(0, MAX_RANKS), metavar="N",
        help="Set --node-rank as vLLM does, to N divided by --data-parallel-size-local.")
    add("--headless", action="store_true",
        help="Only host 0 ever serves the API. " + VLLM_ONLY_HELP)
    add("--join-timeout", type=float_range(1, 86400), metavar="SECONDS",
        help="Wait this long for the other hosts and ranks, and for progress in NCCL's set-up, "
             f"graph capture and the warm-up step (default: {defaults.join_timeout:g}).")
    add("--max-restarts", type=int_range(0), metavar="N",
        help="After a fault, start the ranks again and resume the open requests, up to this many "
             "times (default: 0).")
    add("--min-ranks", type=int_range(1, MAX_RANKS), metavar="N",
        help="With --max-restarts, leave out a device that is at fault twice, as long as this many "
             "ranks remain and can hold the model (default: leave none out).")
    add("--shutdown-timeout", type=float_range(0, 86400), metavar="SECONDS",
        help="After SIGTERM, give open requests this long to finish "
             f"(default: {defaults.shutdown_timeout:g}).")
    add("--host", default=defaults.host,
        help="Listen on this address, for --port and --probe-port (default: %(default)s).")
    add("--probe-port", type=int_range(1, 65535), metavar="PORT",
        help="Answer the probes /live and /ready on this port, on every host.")
    add("--expert-metrics", action=argparse.BooleanOptionalAction,
        help="Serve a metric for each expert of each layer (default: on, unless there are "
             "several API keys).")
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
        help="Store the recurrent state's matrix in this type. f16-pool halves its size, but "
             "loses precision (default: f32).")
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
    add("--default-chat-template-kwargs", action=JsonAction,
        help="Give the chat template these variables, unless a request sets them.")
    add("--tool-call-parser", **_choice(TOOL_CALL_PARSERS, PARSER_ADVICE, TOOL_CALL_ALIASES),
        help="Parse tool calls in this format (default: that of the chat template).")
    add("--enable-auto-tool-choice", action="store_true",
        help="Automatic tool choice is always on. " + VLLM_ONLY_HELP)
    add("--reasoning-parser", **_choice(REASONING_PARSERS, PARSER_ADVICE), metavar="NAME",
        help="Return reasoning apart from the answer. NAME is none, or the name of vLLM's parser "
             "for the model (default: on if the tokenizer has tokens that mark reasoning).")
    add("--reasoning-config", action=JsonAction,
        help="This is vLLM's other way to give --reasoning-parser, with the key reasoning_parser.")
    add("--force-greedy", action="store_true", help="Run every request at temperature 0.")
    add("--generation-config", **_choice(["auto", "vllm"], GENERATION_CONFIG_ADVICE),
        help="With auto, the default, sampling defaults come from the checkpoint's "
             "generation_config.json. With vllm they do not.")
    add("--override-generation-config", action=JsonAction,
        help="Set the defaults of temperature, top_p, top_k, min_p and repetition_penalty, and "
             "with max_new_tokens a limit for every answer.")
    add("--disable-any-whitespace", action=argparse.BooleanOptionalAction,
        help="Leave the model no choice of white space in JSON that follows a schema (default: "
             "off).")
    add("--structured-outputs-config", action=JsonAction,
        help="This is vLLM's way to give --disable-any-whitespace, with a key of that name.")
    add("--strict-parameters", action=argparse.BooleanOptionalAction,
        help="Refuse a request that has an unknown parameter, instead of ignoring the parameter "
             "(default: off).")
    add("--share-prefix-cache", action=argparse.BooleanOptionalAction,
        help="Let all API keys use each other's cached prefixes, by which one can find out what "
             "another has asked (default: off).")
    add("--tokenizer-mode", **_choice(TOKENIZER_MODES, TOKENIZER_ADVICE),
        help="With deepseek_v32 or deepseek_v4, write prompts in that model's encoding instead of "
             "by a chat template (default: auto).")
    add("--allowed-origins", type=origins, nargs="+", action=JoinAction, metavar="ORIGIN",
        help="Let web pages from these origins call the API, or with * from any (default: none). "
             "They may also be given as a JSON list.")
    add("--disable-access-log-for-endpoints", type=url_paths, metavar="PATH,...",
        help="Do not log requests to these paths, or their refusals.")
    # fmt: on


def shared_flags() -> CommandParser:
    """Return a parent parser with the flags that `serve`, `plan` and `generate` have in common."""
    # A flag that is not given stays out of the namespace, so its config field keeps its default.
    parser = CommandParser(add_help=False, argument_default=argparse.SUPPRESS)
    _add_engine_flags(parser.add_argument_group("engine").add_argument)
    _add_operation_flags(parser.add_argument_group("hosts and operation").add_argument)
    _add_recurrent_flags(parser.add_argument_group("recurrent layers").add_argument)
    _add_request_flags(parser.add_argument_group("requests").add_argument)
    add_ignored_flags(parser)
    return parser
