"""One rank alone sees a damaged cache, a wrong result, and a changed buffer."""

import re
from functools import partial
from itertools import count

import pytest
import torch

from lockstep.bench.bit_flips import MLA_OPERATIONS, OPERATIONS
from lockstep.bench.shapes import TINY_SHAPES
from lockstep.collectives import messages
from lockstep.collectives.order import Kind
from lockstep.model.kernels.interface import Kernels
from lockstep.model.kernels.types import CHEAP_RESULT, AlarmWord, PackedWeight
from lockstep.model.layers.recurrent import Recurrent
from lockstep.model.records import find_all
from lockstep.ranks.crosscheck.drills import glitching
from lockstep.scheduler.request import Request
from tests.ranks.crosscheck.test_faults import GREEDY, SAMPLED, blame_of
from tests.support.cluster import Cluster
from tests.support.damaged_caches import assert_each_cache_is_checked
from tests.support.operands import recomputed
from tests.support.rig import Rig, prompt
from tests.support.selection import quick_if

KINDS = ("granitemoe", "deepseek_v4", "glm_moe_dsa", "gpt_oss", "qwen3_next")
FAMILIES = [quick_if(family in KINDS, family) for family in TINY_SHAPES]
PLAIN = {"enable_prefix_caching": False, "async_scheduling": False}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options", [{}, {"dtype": "bfloat16", "kv_cache_dtype": "fp8"}], ids=["float32", "FP8"]
)
def test_the_lowest_bit_of_each_cache_and_state(tiny_of, family, options):
    assert_each_cache_is_checked(Rig(tiny_of(family), **PLAIN, **options))


@pytest.mark.parametrize("block_size", [7, 16])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@torch.inference_mode()
def test_every_cached_token_is_checked_by_a_later_chunk(granite, block_size, dtype):
    rig = Rig(granite, block_size=block_size, dtype=dtype, max_prefill_tokens=37, **PLAIN)
    runner = rig.executor.runner
    for position in range(37):
        rig.add(Request("r", prompt(70), 1))
        assert not list(rig.engine.step().outputs)
        block, offset = divmod(position, block_size)
        values = runner.decoder.mixers[1].cache.values[runner.block_tables.on_host[block]]
        values[position % 2, offset].view(torch.uint8)[position % 32] ^= 1 << position % 8
        (output,) = rig.engine.step().outputs
        assert blame_of(output) == "Rank 0 went wrong in attention, at or before layer 1"


@torch.inference_mode()
def test_a_block_in_the_place_of_another_is_seen_though_both_are_whole(granite):
    rig = Rig(granite, block_size=4, **PLAIN)
    rig.add(GREEDY)
    rig.engine.step()
    table = rig.executor.runner.block_tables.on_host
    table[1] = table[0]
    assert blame_of(*rig.engine.step().outputs).startswith("Rank 0 went wrong in attention")


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
@torch.inference_mode()
def test_the_keys_of_an_indexer_that_has_a_choice(tiny_of, family):
    rig = Rig(tiny_of(family), **PLAIN)
    layer, mixer = next(
        (number, mixer) for number, mixer in enumerate(rig.executor.runner.decoder.mixers)
        if getattr(mixer, "owns_indexer", False) or getattr(mixer, "_index_heads", 0)
    )  # fmt: skip
    rig.add(Request("r", prompt(150), 2))
    rig.engine.step()
    block = rig.executor.runner.block_tables.on_host.item(3)
    mixer.stored(block, 0)[-1].view(-1).view(torch.uint8)[0] ^= 1
    assert blame_of(*rig.engine.step().outputs).endswith(f"attention, at or before layer {layer}")


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("product", [0, 1], ids=["a score", "a weighted sum"])
@torch.inference_mode()
def test_a_wrong_result_of_attention_fails_its_own_request(tiny_of, family, product):
    rig, requests = Rig(tiny_of(family), **PLAIN), [Request(n, prompt(9, int(n)), 1) for n in "01"]
    for number, mixer in enumerate(rig.executor.runner.decoder.mixers):
        if isinstance(mixer, Recurrent):
            continue
        assert not any(each.failure for each in rig.run(requests).values())
        assert not recomputed(mixer.alarm)
        with glitching(mixer.alarm, 1 << 21, 2 + product, 12, 1):
            answers = rig.run(requests)
        (failed,) = (each for each in answers.values() if each.failure)
        assert blame_of(failed).endswith(f"attention, at or before layer {number}")


@pytest.mark.parametrize("family", FAMILIES)
@torch.inference_mode()
def test_the_lowest_bit_of_each_kernels_output(tiny_of, family):
    rig = Rig(tiny_of(family), dtype="bfloat16", **PLAIN)
    ops, struck = rig.executor.runner.ops, []
    ops.run_recorded = partial(Kernels.run_recorded, ops)

    def tapped(real, *arguments, **options):
        result = real(*arguments, **options)
        if next(calls) == 0:
            out = arguments[0] if result is None else result
            out = out[-1] if isinstance(out, tuple) else out
            out[(-1,) * (out.dim() - 1)].view(torch.uint8)[-out.itemsize] ^= 1
            struck.append(real.__name__)
        return result

    for owner, names in ((ops, OPERATIONS), (ops.mla, MLA_OPERATIONS)):
        for name in names:
            setattr(owner, name, partial(tapped, getattr(owner, name)))
    for number in count():
        calls = count(number, -1)
        answer = rig.run([Request("r", [5, 6], 1)])["r"]
        if len(struck) == number:
            break
        assert answer.failure and answer.failure.faulty_ranks == (0,), struck
    assert number > 20 and not answer.failure


@pytest.mark.parametrize(
    ("family", "options"),
    [*((family, {}) for family in KINDS), ("granitemoehybrid", {"quantization": "int8"})],
)
@torch.inference_mode()
def test_the_lowest_bit_of_each_piece_of_cheap_work(tiny_of, family, options):
    rig, request = Rig(tiny_of(family), dtype="bfloat16", **PLAIN, **options), Request("r", [5], 1)
    for number, layer in enumerate(rig.executor.runner.decoder.stack.layers[:2]):
        weights = find_all(PackedWeight, layer, ["indexer"] * number)  # Layers may share one.
        pieces = []
        for alarm in (layer.alarm, layer.mixer.alarm, *(each.known.alarm for each in weights)):
            for turn in count():
                with glitching(alarm, 1, CHEAP_RESULT, turn, turn):
                    answer, left = rig.run([request])["r"], alarm.words[AlarmWord.GLITCH_ROW].item()
                if left >= 0:
                    break
                assert re.match(rf"Rank 0 went wrong in .* layer {number}\b", blame_of(answer))
            assert not answer.failure
            pieces.append(turn)
        assert pieces[0] >= 4 and pieces[1] >= 2 and any(pieces[2:])


def test_a_token_that_changes_alike_in_both_its_places_on_the_way_to_the_host(granite):
    rig = Rig(granite, **PLAIN)
    propose = rig.executor.runner.propose

    def damaging(*arguments):
        results = propose(*arguments)
        assert results[-4] == results[-2]
        results[-4::2] ^= 1
        return results

    rig.executor.runner.propose = damaging
    answer = rig.run([GREEDY])["r"]
    assert (answer.tokens, blame_of(answer)) == (
        [],
        "Rank 0 went wrong in the acceptance of drafts",
    )


@pytest.mark.parametrize("asked", [GREEDY, SAMPLED], ids=["both keys", "two logits"])
def test_flips_of_one_bit_in_two_words_of_a_gather_do_not_cancel(granite, asked):
    cluster = Cluster(granite, 2)
    transport = cluster.rigs[1].executor.group.tensors
    all_gather = transport.all_gather

    def damaging(tag, tensor):
        if tensor.dtype is (torch.float32 if asked is SAMPLED else torch.int64):
            tensor.view(-1)[:2].view(torch.uint8)[tensor.itemsize - 1 :: tensor.itemsize] ^= 128
        return all_gather(tag, tensor)

    transport.all_gather = damaging
    answer = cluster.run([asked])["r"]
    assert blame_of(answer) == "Rank 1 went wrong in the gathering of the logits"


@pytest.mark.parametrize("kind", [Kind.BROADCAST, Kind.EXCHANGE], ids=["plan", "verdicts"])
@pytest.mark.parametrize(("rank", "what"), [(0, "sent"), (1, "received")])
def test_no_rank_acts_on_a_damaged_message(granite, monkeypatch, kind, rank, what):
    monkeypatch.setattr(messages, "SENDERS_LEAD_SECONDS", 0)
    cluster, errors = Cluster(granite, 2), []
    host = cluster.rigs[rank].executor.group.host
    gather = host.all_gather_bytes

    def flipped(message):
        return message[:-1] + bytes([message[-1] ^ 1])

    def damaging(tag, message):
        first, *others = gather(tag, flipped(message) if what == "sent" else message)
        return [first if what == "sent" else flipped(first), *others]

    def send(own):
        group = cluster.rigs[own].executor.group
        group.begin(1)
        try:
            (group.broadcast if kind is Kind.BROADCAST else group.all_gather_bytes)(b"abc")
        except messages.DamagedMessage as error:
            errors.append((error.faulty_rank, str(error)))

    host.all_gather_bytes = damaging
    cluster.on_all_ranks(send)
    assert min(errors)[0] == rank and min(errors)[1].startswith(f"rank {rank} {what} a damaged")
    assert len(errors) == (2 if what == "sent" else 1)
