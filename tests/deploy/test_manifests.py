"""The manifests in deploy/ are valid and consistent, and their commands really run."""

import json
import signal
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import openai
import pytest

from tests.deploy.manifests import (
    FOLDERS,
    KEY,
    NODE,
    Pod,
    labels,
    objects,
    of_kind,
    workload,
)
from tests.support.processes import free_port, status_of, wait_for
from tests.support.rig import plain_tokens, prompt

TOKENS = 150


def flags(container):
    return dict(word.split("=") for word in container["args"] if "=" in word)


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_object_meets_its_schema(folder):
    found, template, _ = workload(folder)
    for each in objects(folder):
        if each["kind"] == "LeaderWorkerSet":  # Kubernetes knows only the pod in it.
            each = {"apiVersion": "v1", "kind": "PodTemplate", "template": template}
            each["metadata"] = found["metadata"]
        kubernetes_validate.validate(each, "1.34", strict=True)


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_is_consistent(folder):
    _, template, size = workload(folder)
    pod = template["spec"]
    (container,) = pod["containers"]
    given = flags(container)
    assert int(given["--ranks"]) == size * container["resources"]["limits"]["nvidia.com/gpu"]
    assert pod["terminationGracePeriodSeconds"] >= int(given["--shutdown-timeout"]) + 5 + 10
    assert pod["securityContext"]["runAsNonRoot"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in container["volumeMounts"]}
    assert mounted["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert given["--device"] == "cuda"
    env = {each["name"]: each.get("value") for each in container["env"]}
    for written in (env["HF_HOME"], env["TRITON_CACHE_DIR"], given["--flight-dir"]):
        assert str(Path(written).parent) in mounted  # The root file system is read-only.
    claims = {each["metadata"]["name"]: each for each in of_kind(folder, "PersistentVolumeClaim")}
    cache = claims[mounted["/cache"]["persistentVolumeClaim"]["claimName"]]
    assert size == 1 or cache["spec"]["accessModes"] == ["ReadWriteMany"]

    def selected(selector):
        return [n for n in range(size) if selector.items() <= labels(folder, n).items()]

    for service in (each["spec"] for each in of_kind(folder, "Service")):
        assert selected(service["selector"]) == ([0] if "ports" in service else [*range(size)])
    (policy,) = (each["spec"] for each in of_kind(folder, "NetworkPolicy"))
    assert selected(policy["podSelector"]["matchLabels"]) == [*range(size)]
    inside = [{"from": [{"podSelector": policy["podSelector"]}]}] * (size > 1)
    outside = [{"ports": [{"port": int(given["--port"])}]}] if "--port" in given else []
    assert policy.get("ingress", []) == inside + outside


@pytest.mark.parametrize(
    ("folder", "signalled"),
    [
        ("deployment", [0]),
        pytest.param("indexed-job", [0, 1], marks=pytest.mark.slow),
        pytest.param("leader-worker-set", [1], marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_its_pods_answer_a_request_and_drain(folder, signalled, granite, tmp_path):
    size, port = workload(folder)[2], free_port()
    # One of them also runs with a single rank on each host, which starts sooner.
    more = ["--ranks=2"] * (folder == "indexed-job")
    with ExitStack() as stack:
        pods = [
            stack.enter_context(Pod(folder, index, granite, tmp_path, port, more))
            for index in reversed(range(size))
        ][::-1]
        wait_for(lambda: all(pod.probe("liveness") == 200 for pod in pods), 100)
        assert pods[0].probe("readiness") == 503
        wait_for(lambda: all(pod.probe("startup") == 200 for pod in pods), 100)
        assert all(pod.probe("readiness") == 200 for pod in pods)

        def ask(key, count):
            url = pods[0].url("http")
            client = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=60)
            return client.completions.create(
                model=str(granite), prompt=prompt(9), max_tokens=count, temperature=0, stream=True,
                extra_body={"return_token_ids": True, "ignore_eos": True},
            )  # fmt: skip

        with pytest.raises(openai.AuthenticationError):
            ask("another", 1)
        count = TOKENS * (1 if size > 1 else 10)
        stream = ask(KEY, count)
        for pod in pods:
            pod.track_descendants()
        for index in signalled:
            pods[index].process.send_signal(signal.SIGTERM)
        wait_for(lambda: all(pod.probe("readiness") == 503 for pod in pods))
        assert all(pod.probe("liveness") == 200 for pod in pods)
        assert status_of(pods[0].url("http") + "/health") == 503
        with pytest.raises(openai.InternalServerError, match="draining"):
            ask(KEY, 1)
        tokens = [token for chunk in stream for token in chunk.choices[0].token_ids]
        assert (len(tokens), tokens[:40]) == (count, plain_tokens(granite, prompt(9), 40))
        assert [pod.finish(30) for pod in pods] == [0] * size
        for pod in pods:
            assert {json.loads(line)["level"] for line in pod.log.splitlines()} == {"info"}
        located = [(e["rank"], e["node"]) for pod in pods for e in pod.events("rank location")]
        assert sorted(located) == [(rank, NODE) for rank in range(2 if more else 2 * size)]


@pytest.mark.slow
def test_a_pod_without_a_gpu_does_not_start(granite, tmp_path):
    with Pod("deployment", 0, granite, tmp_path, 0, ["--ranks=1"], device=None) as pod:
        assert pod.finish() == 1
        assert "cannot start: This host has 1 rank(s) but torch sees 0 CUDA" in pod.log


@pytest.mark.slow
def test_the_batch_job_finishes(granite, tmp_path):
    body = {"prompt": prompt(9), "max_tokens": 300, "temperature": 0, "return_token_ids": True}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/completions"}
    (data := tmp_path / "data").mkdir()
    (data / "requests.jsonl").write_text(json.dumps(line | {"body": body | {"ignore_eos": True}}))
    with Pod("batch", 0, granite, tmp_path, 0) as pod:
        wait_for(lambda: pod.probe("liveness") == 200, 100)
        assert pod.finish() == 0
    (choice,) = json.loads((data / "results.jsonl").read_text())["response"]["body"]["choices"]
    assert choice["token_ids"] == plain_tokens(granite, prompt(9), 300)
