"""vLLM's flags that Lockstep lacks: which are other names, which are ignored and which refused.

A flag is ignored only if that changes neither the answers nor who can get them. docs/vllm.md
lists the same flags for users.
"""

import argparse
from typing import Any

from lockstep.cli.actions import IgnoreAction
from lockstep.cli.values import json_object, one_of

# These are resolved before argparse sees them, because it would take a prompt such as
# "-n is what?" for the flag -n with a value attached.
OTHER_NAMES = {
    "-ac": "--attention-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--master-addr",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--master-port",
    "-dpr": "--data-parallel-start-rank",
    "-ep": "--enable-expert-parallel",
    "-n": "--nnodes",
    "-O": "--optimization-level",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "--data-parallel-address": "--master-addr",
    "--data-parallel-rpc-port": "--master-port",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--guided-decoding-disable-any-whitespace": "--disable-any-whitespace",
    "--kv-cache-memory": "--kv-cache-memory-bytes",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--tensor-parallel": "--tensor-parallel-size",
}

# Each of these also has a form that starts with --no-.
IGNORED_SWITCHES = """
    --aggregate-engine-logging --cudagraph-metrics --disable-cascade-attn
    --disable-chunked-mm-input --disable-custom-all-reduce --disable-fastapi-docs
    --disable-frontend-multiprocessing --disable-hybrid-kv-cache-manager --disable-log-requests
    --disable-log-stats --disable-mm-preprocessor-cache --disable-nccl-for-dp-synchronization
    --disable-uvicorn-access-log --enable-chunked-prefill --enable-ep-weight-filter
    --enable-eplb --enable-flashinfer-autotune --enable-log-requests --enable-mfu-metrics
    --enable-prompt-tokens-details --enable-reasoning --enable-request-id-headers
    --fully-sharded-loras --kv-cache-metrics --language-model-only
    --skip-mm-profiling --trust-remote-code --use-tqdm-on-load
"""
IGNORED_WITH_VALUE = """
    --additional-config --all2all-backend --api-server-count --attention-backend
    --attention-config --compilation-config --cp-kv-cache-interleave-size --cpu-offload-gb
    --data-parallel-backend --dbo-decode-token-threshold --dbo-prefill-token-threshold
    --dcp-comm-backend --decode-context-parallel-size --distributed-executor-backend
    --distributed-timeout-seconds --eplb-config --expert-placement-strategy
    --gdn-prefill-backend --guided-decoding-backend --kernel-config --kv-offloading-backend
    --kv-offloading-size --limit-mm-per-prompt --linear-backend
    --lora-dtype --mamba-backend --mamba-block-size --mamba-cache-mode --max-cpu-loras
    --max-cudagraph-capture-size --max-log-len --max-long-partial-prefills --max-lora-rank
    --max-loras --max-num-partial-prefills --max-parallel-loading-workers
    --max-seq-len-to-capture --media-io-kwargs --mm-encoder-attn-backend --mm-encoder-tp-mode
    --mm-processor-cache-gb --mm-processor-cache-type --mm-processor-kwargs
    --model-loader-extra-config --moe-backend --num-gpu-blocks-override --num-scheduler-steps
    --optimization-level --performance-mode --prefix-caching-hash-algo
    --safetensors-load-strategy --stream-interval --swap-space --ubatch-size --uvicorn-log-level
"""
IGNORED_WITH_VALUES = "--cuda-graph-sizes --cudagraph-capture-sizes"

_TEXT_ONLY = "Lockstep only generates text, so keep this model on vLLM."
# These are ignored with the values that ask for what Lockstep does anyway. Any other value is
# refused, with the advice.
IGNORED_WITH_CHOICES = {
    "--chat-template-content-format": (
        "auto string", "Give --chat-template a template that takes a message's content as a string."
    ),
    "--config-format": ("auto hf", "Use a checkpoint in Hugging Face's format."),
    "--convert": ("auto none", _TEXT_ONLY),
    "--load-format": (
        "auto hf safetensors fastsafetensors instanttensor runai_streamer",
        "Use a checkpoint of safetensors files, and leave the flag out.",
    ),
    "--mamba-cache-dtype": ("auto float32", "For a smaller state, use --ssm-h-dtype f16-pool."),
    "--mamba-ssm-cache-dtype": ("auto float32", "For a smaller state, use --ssm-h-dtype f16-pool."),
    "--max-logprobs": ("20", "That limit is fixed, so leave the flag out."),
    "--model-impl": ("auto vllm", "Lockstep runs its own model code, so leave the flag out."),
    "--prefill-context-parallel-size": ("1", "Give the number of ranks with --ranks."),
    "--response-role": ("assistant", "That role is fixed, so leave the flag out."),
    "--runner": ("auto generate", _TEXT_ONLY),
    "--task": ("auto generate", _TEXT_ONLY),
}  # fmt: skip
# These connectors only keep more of the prefix cache, outside the GPU.
OFFLOADING_CONNECTORS = ("OffloadingConnector", "LMCacheConnector", "LMCacheConnectorV1")

_REFUSALS = {
    "--enable-lora --lora-modules": "LoRA is not supported. Merge the adapter into the checkpoint.",
    "--ssl-keyfile --ssl-certfile --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers "
    "--enable-ssl-refresh": "Lockstep serves plain HTTP. Put a proxy in front of it for TLS.",
    "--middleware --root-path --uds --allow-credentials --allowed-methods --allowed-headers":
        "Lockstep has only --host, --port, --api-key and --allowed-origins. Put a proxy in front "
        "of it for the rest.",
    "--data-parallel-rank --data-parallel-hybrid-lb --data-parallel-external-lb "
    "--data-parallel-multi-port-external-lb --data-parallel-supervisor-port":
        "Only host 0 serves the API. Leave the flag out, and send all requests there.",
    "--hf-config-path --disable-sliding-window": "Change the model's config with --hf-overrides.",
    "--tokenizer --tokenizer-revision --skip-tokenizer-init":
        "The tokenizer is read from the model's folder. Put its files there.",
    "--tool-parser-plugin --reasoning-parser-plugin --logits-processors --worker-cls "
    "--worker-extension-cls --scheduler-cls --io-processor-plugin --code-revision":
        "Lockstep loads no plugins or other code. Leave the flag out.",
    "--kv-events-config":
        "KV cache events are not published. Leave the flag out, and have the router estimate "
        "what is cached.",
    "--otlp-traces-endpoint --collect-detailed-traces":
        "Traces are not exported. Leave the flag out, and use /metrics and the log.",
    "--enable-sleep-mode": "Use --enable-weight-updates, which also serves /sleep and /wake_up.",
    "--tool-server": "The server runs no tools. Leave the flag out, and run them in the client.",
    "--trust-request-chat-template": "A request cannot bring a template. Use --chat-template.",
    "--enable-force-include-usage": "Have clients send stream_options.include_usage.",
    "--return-tokens-as-token-ids": "Have clients send return_token_ids.",
    "--seed": "The server has no seed of its own. Have clients send `seed`.",
    "--hf-token": "Set the environment variable HF_TOKEN.",
    "--device-ids": "Set the environment variable CUDA_VISIBLE_DEVICES.",
    "--max-num-queued-reqs": "Use --max-queue-size.",
}  # fmt: skip
# What to do instead, by flag.
REFUSED = {flag: advice for flags, advice in _REFUSALS.items() for flag in flags.split()}


def add_ignored_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that are accepted and ignored. They stay out of --help."""

    def add(*names: str, **keywords: Any) -> None:
        parser.add_argument(*names, action=IgnoreAction, help=argparse.SUPPRESS, **keywords)

    for flag in IGNORED_SWITCHES.split():
        add(flag, f"--no-{flag[2:]}", nargs=0)
    for flag in IGNORED_WITH_VALUE.split():
        add(flag)
    for flag in IGNORED_WITH_VALUES.split():
        add(flag, nargs="+")
    for flag, (choices, advice) in IGNORED_WITH_CHOICES.items():
        add(flag, choices=choices.split(), type=one_of(choices.split(), advice))
    add("--no-enable-expert-parallel", nargs=0)
    add("--kv-transfer-config", type=_check_only_offloads)


def _check_only_offloads(text: str) -> None:
    """Refuse a --kv-transfer-config by which another server would count on this one's KV cache."""
    config = json_object(text)
    offloads = config.get("kv_connector", OFFLOADING_CONNECTORS[0]) in OFFLOADING_CONNECTORS
    if not offloads or config.get("kv_role", "kv_both") != "kv_both":
        raise argparse.ArgumentTypeError(
            "Lockstep does not pass its KV cache to other servers. Leave the flag out, and have "
            "each server do both prefill and decoding."
        )
