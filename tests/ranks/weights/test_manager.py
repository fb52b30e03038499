"""Weight updates and sleep, on real ranks in one process."""

import gc
import json
import os
import shutil
import weakref

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from lockstep.api.protocol import ServedTensors
from lockstep.api.staging import staged
from lockstep.api.tensor_names import StoredTensors
from lockstep.model.loading.loader import EMBEDDING, LM_HEAD
from lockstep.ranks.startup.model_builder import ModelBuilder
from lockstep.ranks.weights.manager import WeightManager
from lockstep.scheduler.commands import DropWeights, LoadWeights, RemoveStaged, WeightSource
from tests.support import checkpoints
from tests.support.cluster import Cluster
from tests.support.rig import Rig, workload
from tests.support.selection import quick_if

REQUESTS = workload(6)


class Updatable(Cluster):
    def __init__(self, folder, staging, ranks=2, **options):
        super().__init__(folder, ranks, **options)

        self._commands = {}

        def manage(rank):
            rig = self.rigs[rank]
            self._commands[rank] = WeightManager(rig.startup, rig.executor, str(staging))

        self.on_all_ranks(manage)

    def command(self, command):
        results = []

        def run(rank):
            rig = self.rigs[rank]
            had = rig.executor.loaded and weakref.ref(rig.executor.runner)
            if rank:
                rig.executor.run_worker(self._commands[rank])
            else:
                results.append(self.engine.run_command(command, self._commands[0]))
                self.engine.stop_workers()
            if rig.executor.loaded and not (had and had()):
                rig.use(rig.executor.runner)

        self.on_all_ranks(run)
        return results[0]

    def load(self, folder=None):
        return self.command(LoadWeights(WeightSource(folder and str(folder))))

    def apply(self, base, *files):
        """Load staged files on top of the weights that an earlier command reported."""
        return self.command(LoadWeights(replace(base, updates=[*base.updates, *files]), [*files]))


@pytest.fixture(autouse=True)
def quick_collections():
    """Dropping a model collects garbage, which would otherwise walk all of the test process."""
    gc.freeze()
    yield
    gc.unfreeze()


def fresh(folder, **options):
    return Rig(folder, **{"max_seq_len": 128, "threads": 1} | options).bits(REQUESTS)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        quick_if(True, "glm4_moe", {"speculative": "mtp", "data_parallel_size": 2}),
        quick_if(True, "granitemoehybrid", {"quantization": "int8", "dtype": "bfloat16"}),
        *(quick_if(False, each, {}) for each in checkpoints.FAMILIES | checkpoints.MORE_FAMILIES),
    ],
)
def test_after_an_update_the_bits_are_a_fresh_servers(tiny_of, tmp_path, family, options):
    new = checkpoints.retrained(tiny_of(family), tmp_path / "new")
    cluster = Updatable(tiny_of(family), tmp_path, **options)
    before = cluster.bits(REQUESTS)  # This fills the prefix cache.
    assert cluster.load(new).error == ""
    assert cluster.bits(REQUESTS) == fresh(new, **options | {"data_parallel_size": 1}) != before


def test_known_answers_are_taken_again(granite, tmp_path):
    cluster = Updatable(granite, tmp_path, ranks=1)
    cluster.load(checkpoints.retrained(granite, tmp_path / "new"))
    with torch.inference_mode():
        cluster.decoder(0).lm_head.weight.data.view(-1)[5] += 1
    assert cluster.run(REQUESTS[:1])["one-token"].failure.part == "head"


def test_wrong_weights_are_refused_and_the_old_ones_go_on(granite, glm, tmp_path):
    cluster = Updatable(served := shutil.copytree(granite, tmp_path / "served"), tmp_path)
    before, old = cluster.bits(REQUESTS), [cluster.decoder(rank) for rank in range(2)]
    shutil.rmtree(served)  # So they cannot be loaded again.
    norm, experts = "model.norm.weight", "model.layers.2.block_sparse_moe.output_linear.weight"
    changes = {
        "has no tensor model.norm": lambda tensors: tensors.pop(norm),
        "has shape [3]": lambda tensors: tensors.update({norm: torch.ones(3)}),
        "has no use for": lambda tensors: tensors.update(extra=torch.ones(3)),
        "holds NaN": lambda tensors: tensors[experts][-1].fill_(torch.nan),  # Only rank 1's.
    }
    wrong = {"is not a folder": tmp_path / "none", "holds another model": glm}
    for number, message in enumerate([*changes, "truncated", "its rope", "has neither", "LoRA"]):
        wrong[message] = checkpoints.retrained(granite, tmp_path / str(number))
        checkpoints.edit(wrong[message], changes.get(message, len))
    with (wrong["truncated"] / "model.safetensors").open("r+b") as file:
        file.truncate(20_000)
    config = json.loads((granite / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (wrong["its rope"] / "config.json").write_text(json.dumps(config))
    (wrong["has neither"] / "model.safetensors").unlink()
    (wrong["LoRA"] / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    both = shutil.copytree(granite, tmp_path / "both")
    shutil.copy(wrong["its rope"] / "model.safetensors", both)
    wrong["two checkpoints: model.safetensors, and shards such as model-00001"] = both
    wrong["~no-such-user/x is not a folder"] = "~no-such-user/x"

    for message, folder in wrong.items():
        result = cluster.load(folder)
        assert message in result.error and result.has_weights
    assert all(cluster.decoder(rank) is old[rank] for rank in range(2))
    assert cluster.bits(REQUESTS) == before


def test_a_trainers_folder_needs_no_config(granite, tmp_path):
    expected = fresh(new := checkpoints.retrained(granite, tmp_path / "new"))
    for file in new.glob("*.json"):
        file.unlink()
    cluster = Updatable(granite, tmp_path)
    cluster.load(new)
    assert cluster.bits(REQUESTS) == expected


def test_weights_that_change_while_they_load_leave_no_model(granite, tmp_path, monkeypatch):
    new, newer = (checkpoints.retrained(granite, tmp_path / str(seed), seed) for seed in (0, 1))
    cluster, load = Updatable(granite, tmp_path), ModelBuilder.load

    def overwrite_before_rank_1(builder, *arguments):
        if builder.group.rank == 1:
            shutil.copy(newer / "model.safetensors", new)
        return load(builder, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ModelBuilder, "load", overwrite_before_rank_1)
        result = cluster.load(new)
    assert "changed" in result.error
    assert not any(rig.executor.loaded for rig in cluster.rigs)
    assert cluster.command(LoadWeights(cluster.rigs[0].startup.weights)).has_weights
    assert cluster.bits(REQUESTS) == fresh(granite)


def test_staged_tensors_replace_their_own_and_tied_ones(granite, tmp_path):
    (staging := tmp_path / "staging").mkdir()
    tensors = checkpoints.tensors_of(new := checkpoints.retrained(granite, tmp_path / "new"))
    save_file({EMBEDDING: tensors[EMBEDDING] * 2}, staging / "replaced")
    save_file({LM_HEAD: tensors.pop(EMBEDDING)}, staging / "head")
    save_file(tensors, staging / "rest")
    save_file({"model.nrom.weight": torch.ones(64)}, staging / "misspelt")
    cluster = Updatable(granite, staging)
    first = cluster.rigs[0].startup.weights
    assert "has no tensor model.nrom.weight" in cluster.apply(first, "misspelt").error
    kept = cluster.apply(first, "replaced", "head", "rest").source.updates
    assert cluster.bits(REQUESTS) == fresh(new)
    cluster.command(RemoveStaged(kept))
    assert kept == sorted(file.name for file in staging.iterdir()) == ["head", "rest"]


def test_weights_are_known_by_their_contents_on_any_ranks_and_in_any_files(granite, tmp_path):
    first = Rig(granite).startup.weights
    save_file(checkpoints.tensors_of(granite), tmp_path / "model.safetensors")
    cluster = Updatable(granite, tmp_path, ranks=3)
    assert first.digest == cluster.rigs[0].startup.weights.digest
    source = cluster.load(tmp_path).source
    assert first.digest == source.digest

    cluster.command(DropWeights())
    before = (path := tmp_path / "model.safetensors").stat()
    name = "model.layers.1.block_sparse_moe.input_linear.weight"
    checkpoints.edit(tmp_path, lambda tensors: tensors[name][-1, -1, -1].add_(1e-3))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    result = cluster.command(LoadWeights(source))
    assert f"experts.gate_up_proj in {path} is not what was loaded before" in result.error
    assert not result.has_weights and cluster.load(tmp_path).source.digest != first.digest


def test_once_a_folder_has_gone_only_a_complete_set_of_tensors_is_taken(granite, tmp_path):
    (staging := tmp_path / "staging").mkdir()
    tensors = checkpoints.tensors_of(new := checkpoints.retrained(granite, tmp_path / "new", 1))
    save_file(tensors, staging / "all")
    save_file({"model.norm.weight": tensors["model.norm.weight"]}, staging / "one")
    cluster = Updatable(served := shutil.copytree(granite, tmp_path / "served"), staging)
    base = cluster.load(gone := checkpoints.retrained(granite, tmp_path / "gone")).source
    shutil.rmtree(gone)
    shutil.rmtree(served)
    assert "is not a folder on every host. Send every tensor" in cluster.apply(base, "one").error
    whole = cluster.apply(base, "all").source
    cluster.command(DropWeights())
    assert cluster.command(LoadWeights(whole)).error == ""
    assert cluster.bits(REQUESTS) == fresh(new)


@pytest.mark.parametrize(
    "family", [quick_if(each in ("mixtral", "glm4_moe"), each) for each in checkpoints.FAMILIES]
)
def test_the_parameters_of_a_compiled_transformers_model_load(tiny_of, tmp_path, family):
    new = checkpoints.retrained(tiny_of(family), tmp_path / "new")
    cluster = Updatable(tiny_of(family), tmp_path, ranks=1)
    first, model = cluster.rigs[0].startup.weights, checkpoints.oracle(new)
    served = ServedTensors((new / "config.json").read_bytes(), [*first.contents], "")
    for file, given in {
        "parameters": model.named_parameters(),
        "state": model.state_dict().items(),
    }.items():
        stored = StoredTensors({f"_orig_mod.{name}": each for name, each in given}, served)
        with staged(stored, tmp_path / file):
            assert cluster.apply(first, file).error == ""
    assert cluster.bits(REQUESTS) == fresh(new)


def test_sleep_lets_go_of_every_weight_and_cache(glm, tmp_path):
    cluster = Updatable(glm, tmp_path, speculative="mtp")
    before, decoder = cluster.bits(REQUESTS), cluster.decoder(1)
    held = decoder.embedding.table, decoder.moes[0].experts.down.data, decoder.mixers[0].cache.keys
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in held]
    del decoder, held
    assert not cluster.command(DropWeights()).has_weights
    assert not any(storage() is not None for storage in storages)
    cluster.load()
    assert cluster.bits(REQUESTS) == before
