"""What a rank tells its monitor in each stage of start-up."""

from types import SimpleNamespace

from lockstep.model.kernels.reference.ops import TorchKernels
from lockstep.ranks.options import Options
from lockstep.ranks.runner.cuda_graphs import CudaGraphRunner
from lockstep.ranks.startup.startup import Startup
from lockstep.ranks.step import Executor
from lockstep.ranks.tracing.flight_recorder import FlightRecorder
from lockstep.ranks.tracing.progress import RankState


def test_each_stage_is_reported_and_capturing_counts_as_progress(glm, monkeypatch):
    recorder, seen = FlightRecorder(), []

    def note(*_):
        seen.append(recorder.progress())

    def capture(self, work):
        note()
        return lambda: None, work()

    def step(self, plan):
        note()
        return SimpleNamespace(failures={})

    monkeypatch.setattr("lockstep.ranks.startup.startup.upgrade_transports", note)
    monkeypatch.setattr(TorchKernels, "capturable", True)
    monkeypatch.setattr(CudaGraphRunner, "_capture", capture)
    monkeypatch.setattr(Executor, "step", step)
    small = {"max_prefill_tokens": 2, "max_batch_size": 1, "speculative": "off"}
    options = Options(str(glm), device="cpu", kernels="torch", threads=1, **small)
    startup = Startup(options, recorder=recorder)
    startup.read_config()
    startup.load()
    connecting, *capturing, warming_up = seen
    assert (connecting.state, warming_up.state) == (RankState.CONNECTING, RankState.WARMING_UP)
    assert {each.state for each in capturing} == {RankState.CAPTURING}
    assert capturing[0].collectives < capturing[-1].collectives
    assert recorder.progress().state is RankState.LOADING
