"""A Hugging Face hub on loopback, for the real client, and checkpoints to publish on it."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from safetensors.torch import save_file

from lockstep.model.loading.checkpoint import INDEX_FILE
from tests.support.hub import tensors_of

REPO = "acme/tiny"


def sharded(source, folder):
    """Copy a tiny GLM, with a shard for each expert id, one for its MTP module, and the rest."""

    def shard_of(name):
        if name.startswith("model.layers.3."):
            return "mtp.safetensors"
        if expert := re.search(r"\.experts\.(\d+)\.", name):
            return expert_shard(int(expert[1]))
        return "layers-0.safetensors"

    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*"))
    (folder / "experts").mkdir()
    tensors = tensors_of(source)
    shards = {name: shard_of(name) for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": shards}))
    return folder


def expert_shard(expert):
    return f"experts/[{expert}].safetensors"  # As a pattern, this name would not match itself.


def cached_files(cache):
    """List the files that have been downloaded into a cache."""
    snapshots = list(cache.glob("*/snapshots/*"))
    return {
        str(path.relative_to(snapshot))
        for snapshot in snapshots
        for path in snapshot.rglob("*")
        if path.is_file()
    }


class MockHub(ThreadingHTTPServer):
    """Serves the files of `folder`, as they are at each request, as any repository's."""

    request_queue_size = 64  # A connection that finds the queue full waits a second to try again.

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.commit = "a" * 40
        self.downloads = []  # The name of each file that was sent.
        self.before_sending = lambda name: None  # It may wait, or return an error's status.
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.env = {"HF_ENDPOINT": self.url, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "none"}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def serve_this_process(self, monkeypatch):
        """Point the client here. It read its environment when it was imported."""
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "none")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if file := re.fullmatch(r"/[^/]+/[^/]+/resolve/\w+/(.+)", path):
            self._send_file(file[1])
        elif "/tree/" in path:
            files = [path for path in hub.folder.rglob("*") if path.is_file()]
            self._reply(200, json.dumps([self._entry(path) for path in files]).encode())
        else:
            self._reply(200, json.dumps({"id": REPO, "sha": hub.commit}).encode())

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        """Keep the tests' output quiet."""

    def _entry(self, path):
        name = str(path.relative_to(self.server.folder))
        return {"type": "file", "path": name, "size": path.stat().st_size, "oid": _etag(path)}

    def _send_file(self, name):
        hub, path = self.server, self.server.folder / name
        if not path.is_file():
            return self._reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        if self.command == "GET":
            if status := hub.before_sending(name):
                return self._reply(status, b"")
            hub.downloads.append(name)
        return self._reply(200, path.read_bytes(), {"ETag": f'"{_etag(path)}"'})

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        usual = {"Content-Length": len(body), "X-Repo-Commit": self.server.commit}
        for name, value in (usual | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


def _etag(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()
