"""Reports how the compiler orders each kernel's float sums, as a rank of each `tp_size` runs it.

test_triton_compiles.py runs it. Its arguments are FAMILY:TP_SIZE,TP_SIZE….
"""

import re
import sys
from collections import defaultdict
from functools import cache

import torch

from lockstep.model.loading.build import BuildOptions
from tests.model.kernels.compile_ahead import CARDS
from tests.support.compiled import lowered, source_of
from tests.support.meta import META, LaunchRecorder, run_step
from tests.support.processes import report

# The kernels that add floats, apart from the GEMMs, and that are compiled for a number of heads.
BY_HEADS = (
    "store_kv", "attend", "mla_attend", "norm_and_rope", "causal_conv",
    "recurrent_scan", "gated_norm",
)  # fmt: skip
SUM = re.compile(
    r"arith\.addf[^\n]*\n\s*tt\.reduce\.return[^\n]*\n\s*\}\) : \((tensor<[^\n]*?>)\) ->"
)
PRODUCT = re.compile(r"(?:tt\.dot|ttng\.warp_group_dot) [^\n]*-> (tensor<[^\n]*?>) loc")


def layouts_of_sums(ttgir):
    """List the layout of each sum's terms. It says which thread adds which, and so their order."""
    names = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", ttgir, re.M))

    @cache
    def spelled_out(text):
        return re.sub(r"#\w+\b(?!\.)", lambda name: spelled_out(names[name[0]]), text)

    return {spelled_out(each) for pattern in (SUM, PRODUCT) for each in pattern.findall(ttgir)}


def main(*runs):
    for family, sizes in (run.split(":") for run in runs):
        for tp_size in map(int, sizes.split(",")):
            ops, found, seen = (
                LaunchRecorder(META, torch.bfloat16, CARDS[90]),
                defaultdict(set),
                set(),
            )
            run_step(ops, family, build_options=BuildOptions(), tp_size=tp_size)
            for kernel, arguments, options in ops.launches:
                source, _ = source_of(kernel, arguments)
                if source.name in BY_HEADS and source.hash() not in seen:
                    seen.add(source.hash())
                    found[source.name] |= layouts_of_sums(lowered(90, source, options))
            report(family=family, sums={name: sorted(each) for name, each in found.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
