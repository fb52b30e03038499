"""Runs real servers and real torchrun groups for the tests, on loopback."""

import http.client
import json
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
LOCKSTEP = [sys.executable, "-m", "lockstep"]
TIMEOUT_SECONDS = 200
KEYS = ("LOCKSTEP_API_KEY", "VLLM_API_KEY", "LOCKSTEP_ADMIN_KEY")
FRONT_END, MONITOR = "lockstep.frontend", "lockstep.monitor"


def torchrun(ranks):
    """Return the start of a command line that runs this many ranks under torchrun."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, f"--log-dir={os.devnull}"]


def wait_for(condition, seconds=30):
    """Poll `condition` until it returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def status_of(url):
    """Return the HTTP status of a GET, or None if nothing answers."""
    with (
        suppress(OSError),
        closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=1)) as c,
    ):
        c.request("GET", urlsplit(url).path)
        return c.getresponse().status
    return None


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Command:
    """A process whose output goes to files. On exit, it and its descendants are killed.

    It gets a temporary folder of its own, so that `finish` can check that it left nothing there.
    """

    def __init__(self, command, cwd=ROOT, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self.temp = Path(self._folder.name, "tmp")
        self.temp.mkdir()
        self._out, self._err = self.temp.with_name("out"), self.temp.with_name("err")
        inherited = {name: value for name, value in os.environ.items() if name not in KEYS}
        own_folders = {"TMPDIR": str(self.temp), "XDG_STATE_HOME": self._folder.name}
        env = inherited | own_folders | (env or {})
        self.flight_dir = Path(self._folder.name, "lockstep", "flights")
        env.pop("TRITON_INTERPRET", None)
        with self._out.open("a") as out, self._err.open("a") as err:
            self.process = psutil.Popen(
                list(map(str, command)), stdout=out, stderr=err, cwd=cwd, env=env
            )
        self.processes = {self.process}

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.track_descendants()
        for process in filter(alive, self.processes):
            process.kill()
        self.process.wait(30)
        if error[0]:
            print(self.log[-6000:])
        self._folder.cleanup()

    @property
    def output(self):
        return self._out.read_text()

    @property
    def log(self):
        return self._err.read_text(errors="replace")

    def events(self, name=None):
        """Return the lines of the JSON log, or only those whose event is `name`."""
        lines = self.log.split("\n")[:-1]
        records = [json.loads(line[line.index("{") :]) for line in lines if '"event": ' in line]
        return [record for record in records if name in (None, record["event"])]

    def track_descendants(self):
        """Add the current descendants to `processes`, so they are known after their parent dies."""
        with suppress(psutil.NoSuchProcess):
            self.processes |= set(self.process.children(recursive=True))

    def rank(self, number):
        """Return a rank's process. Without a launcher, that is the command's own process."""
        ranks = (p for p in self._children(self.process) if p.cmdline()[1:2] == ["-u"])
        return next((p for p in ranks if p.environ()["RANK"] == str(number)), self.process)

    def child(self, module, rank=0):
        """Return a rank's MONITOR, or the FRONT_END."""
        parent = self.process if module == FRONT_END else self.rank(rank)
        return next(p for p in self._children(parent) if p.cmdline()[-1] == module)

    @staticmethod
    def _children(process):
        return filter(alive, process.children())

    def finish(self, seconds=TIMEOUT_SECONDS):
        """Wait until the command and all its descendants have exited, and return its status."""
        wait_for(lambda: self.track_descendants() or not alive(self.process), seconds)
        wait_for(lambda: not any(map(alive, self.processes)), 10)
        assert not [*self.temp.glob("lockstep*"), *self.temp.glob("torchelastic*")]
        return self.process.wait(5)


class Server(Command):
    """`lockstep serve` on a free port. Entering it waits until it is serving."""

    def __init__(self, model, options="", ranks=2, python=LOCKSTEP[:1], device="cpu", **kwargs):
        options = f"--ranks {ranks} --device {device} --port 0 --log-format json {options}"
        if device == "cuda":  # Several ranks may share a GPU, so none may take all its memory.
            options += " --kv-cache-memory-bytes 100MB"
        super().__init__([*python, "-m", "lockstep", "serve", model, *options.split()], **kwargs)
        self.model = str(model)

    def __enter__(self):
        try:
            self.wait_until_serving()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def wait_until_serving(self):
        wait_for(lambda: self.events("serving") or not alive(self.process), TIMEOUT_SECONDS)
        self.url = self.events("serving")[0]["url"]
        self.track_descendants()
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="-", max_retries=0, timeout=90
        )

    def interrupt(self):
        """Send SIGINT, and return the exit status."""
        self.process.send_signal(signal.SIGINT)
        return self.finish(30)

    def complete(self, prompt, max_tokens, temperature=0, ignore_eos=True, extra=None, **more):
        """Request a completion with its token ids. By default it is greedy and ignores EOS."""
        return self.client.completions.create(
            model=self.model,
            prompt=prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            extra_body={"return_token_ids": True, "ignore_eos": ignore_eos} | (extra or {}),
            **more,
        )

    def tokens(self, prompt, max_tokens, **more):
        return self.complete(prompt, max_tokens, **more).choices[0].token_ids

    def metric(self, name, **labels):
        """Return the value of the one sample with this name and these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"lockstep:{name}" and labels.items() <= sample.labels.items()
        ]
        return value


def run_on_ranks(ranks, module, *arguments, env=None):
    """Run a module of these tests under torchrun, and return the JSON that it prints."""
    with Command([*torchrun(ranks), "-m", module, *arguments], env=env) as command:
        assert command.finish() == 0
        return [json.loads(line) for line in command.output.splitlines() if line.startswith("{")]


def report(**fields):
    """Print a line of JSON for `run_on_ranks`, in one write so that ranks' lines do not mix."""
    os.write(1, json.dumps(fields).encode() + b"\n")
