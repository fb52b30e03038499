"""The plan of DeepSeek-V4's cache, its errors, and what is allocated from it."""

import json
import math
from dataclasses import replace

import pytest
import torch

from lockstep.model.errors import ModelError
from lockstep.model.layers import compressed_cache
from lockstep.model.layers.base import Pools
from lockstep.model.layers.compressed_cache import CacheShape, allocate_layer, plan_cache
from lockstep.model.loading.build import BuildOptions
from lockstep.model.loading.config import read_config
from lockstep.model.loading.dry_run import ModelSizer
from lockstep.ranks.options import Options
from lockstep.ranks.preflight.available import allocated_bytes, empty_gpu
from lockstep.ranks.preflight.inputs import PlanInputs
from lockstep.ranks.preflight.pool_sizes import PoolSizes

CPU = torch.device("cpu")
MILLION = 1 << 20
SMALL = CacheShape(3, (0, 4, 128), head_dim=32, index_dim=16, model_limit=4096)
FLASH = CacheShape(43, (0, 0, *[4, 128] * 20, 4), 512, 128, MILLION)


def total(shape, context):
    return sum(buffer.bytes for buffer in plan_cache(shape, context))


def test_the_plan_gives_the_known_totals():
    assert total(SMALL, 128) == 66_624
    assert total(FLASH, MILLION) == 7_232_045_056


def test_the_plan_lists_each_buffer_of_a_short_context():
    bf16, f32 = torch.bfloat16, torch.float32
    assert plan_cache(SMALL, 7) == [
        (0, "window KV", (7, 32), bf16, None),
        (1, "window KV", (7, 32), bf16, None),
        (1, "compressed KV", (1, 32), bf16, None),
        (1, "compressor values", (1, 8, 64), f32, 0),
        (1, "compressor scores", (1, 8, 64), f32, -math.inf),
        (1, "indexer KV", (1, 16), bf16, None),
        (1, "indexer values", (1, 8, 32), f32, 0),
        (1, "indexer scores", (1, 8, 32), f32, -math.inf),
        (2, "window KV", (7, 32), bf16, None),
        (2, "compressor values", (1, 128, 32), f32, 0),
        (2, "compressor scores", (1, 128, 32), f32, -math.inf),
    ]


def allocate(blocks):
    return allocate_layer(SMALL, 1, Pools(blocks, 128, 128, states=1), CPU)


@pytest.mark.parametrize(
    ("action", "error", "place"),
    [
        (lambda: plan_cache(SMALL, 0), "EmptyContext", (None, None)),
        (lambda: plan_cache(SMALL, 4097), "ContextTooLong", (None, None)),
        (lambda: replace(SMALL, window=64), "WrongWindow", (None, None)),
        (lambda: replace(SMALL, layers=4), "WrongRatioCount", (None, None)),
        (lambda: replace(SMALL, ratios=(0, 4, 8)), "WrongRatio", (2, None)),
        (lambda: total(replace(SMALL, model_limit=2**60), 2**60), "TooLarge", (1, "compressed KV")),
        (lambda: allocate(2**60), "TooLarge", (1, "compressed KV")),
        (lambda: allocate(2**50), "AllocationFailed", (1, "compressed KV")),
    ],
)
def test_each_error_has_its_type_and_names_its_place(action, error, place):
    with pytest.raises(getattr(compressed_cache, error)) as caught:
        action()
    assert (caught.value.layer, caught.value.buffer) == place
    assert all(str(part) in str(caught.value) for part in place if part is not None)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"compress_ratios": [0, 4]}, "WrongRatioCount"),
        ({"compress_ratios": [0, 4, 128, 4]}, "WrongRatioCount"),
        ({"compress_ratios": [0, 4, 128, 0], "num_nextn_predict_layers": 0}, "WrongRatioCount"),
        ({"compress_ratios": [0, 2, 128]}, "WrongRatio"),
        ({"compress_rate_hca": 64}, "WrongRatio"),
        ({"sliding_window": 256}, "WrongWindow"),
    ],
)
def test_a_config_meets_the_same_errors(tmp_path, changes, error):
    fields = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]} | changes
    with pytest.raises(ModelError, match=r"config\.json cannot be served") as raised:
        model_sizes(tmp_path, **fields)()
    assert type(raised.value.__cause__) is getattr(compressed_cache, error)


def model_sizes(folder, **fields):
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"} | fields))
    return ModelSizer(folder, read_config(folder, 1), "triton", torch.bfloat16, BuildOptions())


def test_the_preflight_counts_what_the_cache_plan_does(tmp_path):
    model = model_sizes(tmp_path, num_hidden_layers=43, compress_ratios=[*FLASH.ratios, 0])
    inputs = PlanInputs(model, Options(), (empty_gpu(1),))
    # Layers of ratio 4 have two compressors, with rings of 8 rows.
    fours, others = (FLASH.ratios.count(ratio) for ratio in (4, 128))
    sums = 43 * 128 + 2 * fours * (MILLION // 4 + 8) + others * (MILLION // 128 + 128)
    assert PoolSizes(inputs, 1, MILLION).sequence_bytes == 7_232_045_056 + 4 * sums


def test_a_million_tokens_cost_only_their_initialised_state():
    pools, before = Pools(MILLION // 128, 128, MILLION, states=1), allocated_bytes(CPU)
    caches = [allocate_layer(FLASH, layer, pools, CPU) for layer in range(FLASH.layers)]
    initialised = sum(b.bytes for b in plan_cache(FLASH, MILLION) if b.initial is not None)
    assert allocated_bytes(CPU) - before < initialised + (4 << 20) < 20 << 20

    windows, (compressed, indexer) = caches[2]
    entries = compressed.pages.entries
    assert entries.untyped_storage().data_ptr() == windows.data_ptr()
    assert entries.data_ptr() == windows.data_ptr() + windows.nbytes
    for cache in (compressed, indexer):
        values, scores = cache.rings.chunk(2, 2)
        assert not values.any() and scores.isneginf().all()
