"""Cards that the stand-in runtime can pose as, and how to start a process on one."""

from pathlib import Path
from typing import NamedTuple

from tests.support.processes import ROOT
from tests.support.selection import needs

FOLDER = ROOT / ".venv/cuda"
LIBRARY, PYTHON = FOLDER / "stand-in/libcuda.so.1", FOLDER / "bin/python"
NCCL_MIB = 700

needs_stand_in = needs("the stand-in CUDA runtime", LIBRARY.exists())


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # Of a multiprocessor.
    mib: int

    def environment(self, compiles=False, gpus=8):
        """Unless it `compiles`, each Triton kernel is replaced by an empty one, which is quick."""
        settings = self._asdict() | {"gpus": gpus, "nccl_mib": NCCL_MIB, "compiles": int(compiles)}
        return {f"STAND_IN_{name.upper()}": str(value) for name, value in settings.items()} | {
            "LD_PRELOAD": str(LIBRARY),
            "LD_LIBRARY_PATH": str(LIBRARY.parent),
            "PYTHONPATH": f"{Path(__file__).with_name('site')}:{ROOT}",
            "OMP_NUM_THREADS": "1",
            # Torch asks NVML for the number of GPUs, and on a real GPU host would get an answer.
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        }


A100 = Card(80, 108, 164 << 10, 81920)
A10 = Card(86, 72, 100 << 10, 23028)
L40S = Card(89, 142, 100 << 10, 46068)
H100 = Card(90, 132, 228 << 10, 81559)
H200 = H100._replace(mib=143771)
B200 = Card(100, 148, 228 << 10, 183359)
RTX_PRO_6000 = Card(120, 188, 100 << 10, 97887)
