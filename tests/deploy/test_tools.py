"""Checks with Kubernetes' and Prometheus' own programs, which `make test-all` installs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from lockstep.bench.scale import DEEPSEEK_V3
from tests.deploy.manifests import DEPLOY, FOLDERS, objects, queries, workload
from tests.support.processes import LOCKSTEP, Command, free_port, wait_for
from tests.support.selection import needs

pytestmark = pytest.mark.slow

# A stand-in for the controller's definition, with the fields of its v1 API that we use.
GROUPS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: leaderworkersets.leaderworkerset.x-k8s.io
spec:
  group: leaderworkerset.x-k8s.io
  scope: Namespaced
  names: {kind: LeaderWorkerSet, plural: leaderworkersets}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                replicas: {type: integer}
                startupPolicy: {type: string, enum: [LeaderCreated, LeaderReady]}
                leaderWorkerTemplate:
                  type: object
                  properties:
                    size: {type: integer}
                    restartPolicy: {type: string, enum: [RecreateGroupOnPodRestart, None]}
                    workerTemplate: {type: object, x-kubernetes-preserve-unknown-fields: true}
"""


def needs_programs(*programs):
    return needs(", ".join(programs), all(map(shutil.which, programs)))


def run(*command, text=None):
    words = list(map(str, command))
    return subprocess.run(words, input=text, capture_output=True, text=True, timeout=60)


def succeeds(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@needs_programs("promtool")
def test_promtool_accepts_every_query_and_the_alerts_fire(tmp_path):
    succeeds(run("promtool", "check", "rules", DEPLOY / "monitoring/alerts.yaml"))
    succeeds(run("promtool", "test", "rules", Path(__file__).with_name("alert_cases.yaml")))
    rules = [
        {"record": f"query{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries())
    ]
    (file := tmp_path / "all.yaml").write_text(
        yaml.dump({"groups": [{"name": "a", "rules": rules}]})
    )
    succeeds(run("promtool", "check", "rules", file))


@needs_programs("kubectl")
def test_the_rdma_overlay_adds_to_its_base_and_changes_nothing_else():
    base, overlay = (
        list(yaml.safe_load_all(succeeds(run("kubectl", "kustomize", DEPLOY / folder)).stdout))
        for folder in ("leader-worker-set", "rdma")
    )
    (group,) = (each for each in overlay if each["kind"] == "LeaderWorkerSet")
    (container,) = group["spec"]["leaderWorkerTemplate"]["workerTemplate"]["spec"]["containers"]
    assert container["resources"]["limits"].pop("rdma/hca_shared_devices_a") == 1
    assert container["env"].pop() == {"name": "NCCL_NET", "value": "IB"}
    assert overlay == base


@needs_programs("kubectl")
def test_the_example_in_attention_groups_fits_its_gpus(tmp_path):
    built = succeeds(run("kubectl", "kustomize", DEPLOY / "attention-groups")).stdout
    (group,) = (each for each in yaml.safe_load_all(built) if each["kind"] == "LeaderWorkerSet")
    template = group["spec"]["leaderWorkerTemplate"]
    (container,) = template["workerTemplate"]["spec"]["containers"]
    assert template["size"] * container["resources"]["limits"]["nvidia.com/gpu"] == 16
    (tmp_path / "config.json").write_text(
        json.dumps(DEEPSEEK_V3 | {"max_position_embeddings": 163840})
    )
    flags = [word for word in container["args"][2:] if "$(" not in word]
    command = *LOCKSTEP, "plan", tmp_path, *flags, "--device-memory", "141GB", "--json"
    plan = json.loads(succeeds(run(*command)).stdout)
    assert plan["fits"] and plan["data_parallel_size"] == 8


@needs_programs("etcd", "kube-apiserver", "kubectl", "openssl")
def test_an_api_server_takes_every_folder_under_the_restricted_policy(tmp_path):
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port, key, tokens = free_port(), tmp_path / "key", tmp_path / "tokens"
    succeeds(run("openssl", "genrsa", "-out", key, 2048))
    tokens.write_text("token,admin,1,system:masters\n")
    etcd = f"""etcd --data-dir={tmp_path}/etcd --listen-client-urls={store}
        --advertise-client-urls={store} --listen-peer-urls={peers}"""
    server = f"""kube-apiserver --etcd-servers={store} --cert-dir={tmp_path}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
        --secure-port={port} --token-auth-file={tokens} --service-cluster-ip-range=10.0.0.0/24
        --service-account-issuer=https://localhost --service-account-key-file={key}
        --service-account-signing-key-file={key}
        --disable-admission-plugins=ServiceAccount,StorageObjectInUseProtection"""
    kubectl = f"""kubectl --kubeconfig=/dev/null --server=https://127.0.0.1:{port} --token=token
        --certificate-authority={tmp_path}/apiserver.crt --cache-dir={tmp_path}/cache""".split()
    with Command(etcd.split()), Command(server.split()):
        wait_for(lambda: run(*kubectl, "get", "namespace", "default").returncode == 0, 60)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        succeeds(run(*kubectl, "label", "namespace", "default", *levels))
        succeeds(run(*kubectl, "apply", "-f", "-", text=GROUPS))
        wait_for(lambda: run(*kubectl, "get", "leaderworkersets").returncode == 0)
        strictly = ["apply", "--validate=strict", "--warnings-as-errors"]
        for folder in FOLDERS:
            applied = succeeds(run(*kubectl, *strictly, "-k", DEPLOY / folder))
            assert applied.stdout.count(" created") == len(objects(folder))
            pod = {"apiVersion": "v1", "kind": "Pod"} | workload(folder)[1]
            pod["metadata"]["name"] = folder
            succeeds(run(*kubectl, *strictly, "-f", "-", text=yaml.dump(pod)))
        for folder in ("rdma", "attention-groups", "monitoring"):
            # A claim that is not bound cannot grow, and here none is.
            succeeds(run(*kubectl, "delete", "persistentvolumeclaims", "--all"))
            succeeds(run(*kubectl, *strictly, "-k", DEPLOY / folder))
