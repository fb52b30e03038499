"""A server is one model from its start to its end, whatever becomes of the files."""

import shutil

import openai
import pytest

from tests.support import checkpoints
from tests.support.processes import Server, wait_for

pytestmark = pytest.mark.slow

CHAT = {"messages": [{"role": "user", "content": "?"}], "max_tokens": 2}


def fingerprint(server):
    return server.complete([3], 1).system_fingerprint


def restart(server):
    count = server.metric("restarts_total")
    server.rank(1).kill()
    wait_for(lambda: server.metric("restarts_total") > count)


def test_restarted_ranks_read_no_setting_again(granite, tmp_path):
    model = checkpoints.retrained(granite, tmp_path / "first")
    (link := tmp_path / "latest").symlink_to(model)
    (config := tmp_path / "a.yaml").write_text("max-restarts: 2\n")
    with Server(link, f"--config {config}") as server:
        before, expected = fingerprint(server), server.tokens([3], 1500)
        config.write_text("max-restarts: 2\nkv-cache-dtype: fp8\n")
        checkpoints.edit_config(model, attention_multiplier=0.9)
        (model / "tokenizer.json").unlink()
        link.unlink()
        link.symlink_to(checkpoints.retrained(granite, tmp_path / "second", 1))
        stream = server.complete([3], 1500, stream=True)
        restart(server)
        chunks = list(stream)
        assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == expected
        assert {chunk.system_fingerprint for chunk in chunks} == {before}
        assert server.metric("resumed_requests_total") == 1

        checkpoints.edit(model, lambda tensors: tensors["model.norm.weight"].mul_(2))
        stream = server.complete([3], 4000, stream=True)
        server.rank(1).kill()
        with pytest.raises(openai.APIError, match=r"model\.norm\.weight .* not what was loaded"):
            list(stream)
        assert server.finish(60) == 1


def test_the_start_up_folder_is_not_needed_after_an_update(granite, tmp_path):
    first = shutil.copytree(granite, tmp_path / "first")
    new = checkpoints.retrained(granite, tmp_path / "new")
    with Server(first, "--max-restarts 1 --enable-weight-updates") as server:
        server.http.post("/update_weights", json={"weight_dir": str(new)}).raise_for_status()
        expected = server.tokens([3], 20), fingerprint(server)
        shutil.rmtree(first)
        restart(server)
        assert (server.tokens([3], 20), fingerprint(server)) == expected
        assert server.tokens([3], 3, extra={"guided_regex": "aaa"}, ignore_eos=False)


def test_the_fingerprint_changes_with_the_answers_and_only_with_them(granite, tmp_path):
    new = checkpoints.retrained(granite, tmp_path / "new")
    with Server(granite, "--enable-weight-updates", ranks=1) as server:
        first = fingerprint(server)
        for route, body in {
            "chat/completions": CHAT,
            "messages": CHAT,
            "responses": {"input": "?"},
        }.items():
            assert server.http.post(f"/v1/{route}", json=body).json()["system_fingerprint"] == first
        found = []
        for folder in (new, granite):
            server.http.post("/update_weights", json={"weight_dir": str(folder)})
            found.append(fingerprint(server))
        assert found[0] != found[1] == first
    copy = shutil.copytree(granite, tmp_path / "copy")
    with Server(copy, "--max-batch-size 3 --speculative off", ranks=3) as server:
        assert fingerprint(server) == first
    with Server(granite, "--kv-cache-dtype fp8", ranks=1) as server:
        assert fingerprint(server) != first
