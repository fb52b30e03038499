"""Damages each kind of cache and state of a model, each in a sequence of its own."""

import torch

from lockstep.scheduler.request import Request
from tests.support.rig import pages_of, prompt


def _unread(mixer, length):
    """The caches that have no entry yet, or whose indexer has no choice to make."""
    indexer = getattr(mixer, "indexer", None)
    top_k = indexer.top_k if indexer else getattr(mixer, "index_topk", 0)
    fewest = (1, top_k + 1)
    return [p for p, n in zip(pages_of(mixer), fewest, strict=False) if length // p.ratio < n]


@torch.inference_mode()
def assert_each_cache_is_checked(rig, length=5, layers=None):
    """Flip the lowest bit of a value in use. Only that sequence may fail, for its layer."""
    runner, targets, kinds = rig.executor.runner, [], set()
    for number, layer in enumerate(runner.decoder.stack.layers[:layers]):
        stored = layer.mixer.stored(0, 0) if layer.mixer else []
        if (kind := (type(layer.mixer), len(stored))) not in kinds:
            kinds.add(kind)
            targets += [(number, layer.mixer, index) for index in range(len(stored))]
    assert targets
    for number in range(len(targets) + 1):
        rig.add(Request(str(number), prompt(length, number), 2))
    rig.engine.step()
    sequences = {each.request.id: each for each in rig.scheduler.groups[0].running}
    expected = {}
    for name, (number, mixer, index) in enumerate(targets):
        slot = sequences[str(name)].slot
        block = runner.block_tables.on_host.item(runner.block_tables.offsets(slot))
        tensor = mixer.stored(block, slot)[index]
        tensor.view(-1).view(torch.uint8)[0] ^= 1
        if not any(tensor.is_set_to(each.in_block(block)) for each in _unread(mixer, length)):
            expected[str(name)] = f"Rank 0 went wrong in attention, at or before layer {number}"
    failures = {}
    while rig.engine.has_unfinished_requests:
        outputs = rig.engine.step().outputs
        failures |= {each.request_id: each.failure for each in outputs if each.failure}
    assert {name: each.message.partition(". ")[0] for name, each in failures.items()} == expected
