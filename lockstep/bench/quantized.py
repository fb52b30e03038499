"""The `quantized` and `kv-cache` suites: what packed weights and an FP8 cache do to perplexity."""

from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from lockstep.bench import memory
from lockstep.bench.client import BenchError, Client
from lockstep.bench.context import BenchContext
from lockstep.bench.perplexity import perplexity
from lockstep.bench.report import Row, Table
from lockstep.bench.server import BASELINE_FLAGS, ON_CPU
from lockstep.model.loading import hub
from lockstep.model.loading.checkpoint import SINGLE_FILE
from lockstep.model.loading.config import read_config

# The weights of a scheme of compressed-tensors, for each format.
FORMATS = {
    "INT4": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
    "NVFP4": {
        "num_bits": 4,
        "type": "float",
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": "torch.float8_e4m3fn",
        "zp_dtype": "torch.float8_e4m3fn",
    },
}


def quantized_suite(bench: BenchContext) -> list[Table]:
    """Pack the model in each format, and measure its perplexity and its peak memory."""
    if not find_spec("compressed_tensors"):
        raise BenchError("this suite needs compressed-tensors: pip install compressed-tensors")
    from lockstep.bench.compress import compress

    source = hub.fetch_config_files(bench.model)
    config = read_config(source, 1)
    if config.quantization_config:
        raise BenchError("this suite needs a model that is not quantised already")
    # Serving the model first also downloads its weights.
    unquantized, _ = _perplexity(bench, bench.model)
    perplexities: list[Row] = []
    memories: list[Row] = []
    for name, weights in FORMATS.items():
        with TemporaryDirectory() as folder:
            packed, expanded = Path(folder, "packed"), Path(folder, "expanded")
            groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
            compress(source, packed, expanded, {"config_groups": groups, "ignore": ["lm_head"]})
            ours, tokens = _perplexity(bench, str(packed))
            floats, _ = _perplexity(bench, str(expanded))
            perplexities.append(
                {
                    "Format": name,
                    "Tokens": tokens,
                    "Unquantised": f"{unquantized:.3f}",
                    "Packed": f"{ours:.3f}",
                    "Expanded": f"{floats:.3f}",
                    "Change": f"{ours / floats - 1:+.2%}",
                }
            )
            memories.append({"Format": name} | _memory(bench, packed, config.vocab_size))
    return [
        Table("Perplexity, and its change from the expanded weights to the packed.", perplexities),
        Table("Resident memory under the worst load.", memories),
    ]


def kv_cache_suite(bench: BenchContext) -> list[Table]:
    """Measure perplexity with the KV cache in the model's dtype, and in FP8."""
    exact, tokens = _perplexity(bench, bench.model)
    rounded, _ = _perplexity(bench, bench.model, "--kv-cache-dtype fp8")
    row: Row = {"Tokens": tokens, "auto": f"{exact:.3f}", "fp8": f"{rounded:.3f}"}
    row["Change"] = f"{rounded / exact - 1:+.2%}"
    return [Table("Perplexity by --kv-cache-dtype.", [row])]


def _perplexity(bench: BenchContext, model: str, flags: str = "") -> tuple[float, int]:
    with bench.stack:
        return perplexity(Client(bench.server(f"{BASELINE_FLAGS} {flags}", model=model).url))


def _memory(bench: BenchContext, folder: Path, vocab_size: int) -> Row:
    with bench.stack:
        server = bench.server(f"{memory.OPTIONS} {ON_CPU}", model=str(folder))
        memory.apply_worst_load(server, vocab_size)
        (plan,), (_, peak) = server.events("memory plan"), server.resident_bytes(0)
    return {
        "File, MB": (folder / SINGLE_FILE).stat().st_size / 1e6,
        "Plan's weights, MB": plan["weights"] / 1e6,
        "Plan's total, MB": plan["total"] / 1e6,
        "Peak, MB": peak / 1e6,
    }
