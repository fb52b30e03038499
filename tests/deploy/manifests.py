"""Reads the manifests, and runs their pods locally as a controller and a kubelet would."""

import json
import re
import sys
from pathlib import Path

import yaml

from tests.support.processes import ROOT, Command, free_port, status_of

DEPLOY = ROOT / "deploy"
FOLDERS = ["deployment", "indexed-job", "leader-worker-set", "batch"]
KEY = "a key"
NODE = "a-node"
INDEX = "batch.kubernetes.io/job-completion-index"
WORKER_INDEX = "leaderworkerset.sigs.k8s.io/worker-index"


def objects(folder):
    files = yaml.safe_load((DEPLOY / folder / "kustomization.yaml").read_text())["resources"]
    return [each for f in files for each in yaml.safe_load_all((DEPLOY / folder / f).read_text())]


def of_kind(folder, kind):
    return [each for each in objects(folder) if each["kind"] == kind]


def workload(folder):
    """Return a folder's workload object, its pod template, and its number of pods."""
    found = objects(folder)[0]
    spec = found["spec"]
    if group := spec.get("leaderWorkerTemplate"):
        return found, group["workerTemplate"], group["size"]
    return found, spec["template"], spec.get("completions", 1)


def labels(folder, index):
    """Return a pod's labels, including the one that its controller adds."""
    found, template, _ = workload(folder)
    added = {"Job": {INDEX: str(index)}, "LeaderWorkerSet": {WORKER_INDEX: str(index)}}
    return template["metadata"]["labels"] | added.get(found["kind"], {})


def expand(text, env):
    """Replace each $(NAME) in `text`, as Kubernetes does."""
    return re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], text)


def queries():
    """Return every PromQL query in the alerts and the dashboard."""
    rules = yaml.safe_load((DEPLOY / "monitoring/alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((DEPLOY / "monitoring/dashboard.json").read_text())["panels"]
    return [each["expr"] for each in (*rules, *(t for panel in panels for t in panel["targets"]))]


class Pod(Command):
    """Runs a pod's container command as a local process.

    It changes only what would collide on one machine: paths, host names, ports and the model.
    It also runs on `device`, unless that is None.
    """

    def __init__(self, folder, index, model, volumes, master_port, more=(), device="cpu"):
        found, template, size = workload(folder)
        (self.container,) = template["spec"]["containers"]
        self.ports = {"8000": free_port(), "8001": free_port(), "29500": master_port}
        names = {"0.0.0.0"}
        env = {"CUDA_VISIBLE_DEVICES": ""}
        if found["kind"] == "LeaderWorkerSet":
            env["LWS_LEADER_ADDRESS"] = "localhost"
            env |= {"LWS_GROUP_SIZE": str(size), "LWS_WORKER_INDEX": str(index)}
        for service in of_kind(folder, "Service"):
            if service["spec"].get("publishNotReadyAddresses"):
                assert service["metadata"]["name"] == template["spec"]["subdomain"]
                names.add(f"{found['metadata']['name']}-0.{service['metadata']['name']}")

        def local(value):
            for mount in self.container["volumeMounts"]:
                if value.startswith(mount["mountPath"] + "/") and mount["name"] != "tmp":
                    return str(volumes) + value
            return "127.0.0.1" if value in names else str(self.ports.get(value, value))

        for variable in self.container["env"]:
            source = variable.get("valueFrom", {})
            if "value" in variable:
                env[variable["name"]] = local(variable["value"])
            elif "fieldRef" in source:
                fields = {f"metadata.annotations['{INDEX}']": str(index), "spec.nodeName": NODE}
                env[variable["name"]] = fields[source["fieldRef"]["fieldPath"]]
            elif source["secretKeyRef"]["key"] == "api-key":
                env[variable["name"]] = KEY
        env["MODEL"] = str(model)
        words = [expand(word, env).partition("=") for word in self.container["args"]]
        arguments = [flag + equals + local(value) for flag, equals, value in words]
        if device:
            arguments.append(f"--device={device}")
        (program,) = self.container["command"]
        command = [Path(sys.executable).with_name(program), *arguments, *more]
        super().__init__(command, cwd=volumes, env=env)

    def url(self, port):
        (number,) = [p["containerPort"] for p in self.container["ports"] if p["name"] == port]
        return f"http://127.0.0.1:{self.ports[str(number)]}"

    def probe(self, kind):
        """Return the status of the startup, liveness or readiness probe."""
        request = self.container[f"{kind}Probe"]["httpGet"]
        return status_of(self.url(request["port"]) + request["path"])
