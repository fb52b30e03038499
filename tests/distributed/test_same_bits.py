import json

import pytest

from tests.support.processes import run_on_ranks
from tests.support.rig import alone, varied, workload

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "transport"),
    [(3, "shm")]
    + [pytest.param(*x, marks=pytest.mark.slow) for x in [(2, "shm"), (4, "shm"), (3, "gloo")]],
)
def test_any_number_of_ranks_gives_one_ranks_bits(
    granite, glm, draft, tiny_of, request, tmp_path, ranks, transport
):
    runs = [
        f"{folder}:{dtype}:{variation}"
        for folder in (granite, glm)[ranks == 4 or transport == "gloo" :]
        for dtype in ("bfloat16", "float32")
        for variation in ("batched", "everything")
        if (dtype == "float32") == (variation == "batched")
    ]
    if transport == "shm" and ranks == 3:
        qwen, *others = map(request.getfixturevalue, ("qwen", "mamba", "v3", "v4"))
        runs += [f"{folder}:float32:everything" for folder in others]
        runs += [f"{tiny_of(family)}:bfloat16:everything" for family in ("gpt_oss", "nemotron_h")]
        runs += [f"{folder}:bfloat16:everything, replayed" for folder in (qwen, others[-1])]
    if ranks == 3 and transport == "shm":
        rig = varied(glm, "float32", "batched")
        rig.run(workload())
        profile = {"format": 1, "rows": rig.executor.runner.decoder.expert_load.tolist()}
        (tmp_path / "profile").write_text(json.dumps(profile))
        runs += [
            f"{glm}:bfloat16:everything:quantization=int8",
            f"{granite}:bfloat16:everything:speculative=self",
            f"{granite}:float32:everything:speculative=dflash:draft_model={draft}",
            f"{glm}:float32:everything:expert_profile={tmp_path}/profile",
            placed := f"{glm}:float32:batched:expert_profile={tmp_path}/profile",
        ]
    in_groups = f"everything:data_parallel_size={3 if ranks == 3 else 2}"
    runs += [f"{glm}:bfloat16:{in_groups}", f"{granite}:float32:{in_groups}:expert_return=routed"]
    reports = run_on_ranks(ranks, "tests.distributed.on_ranks", transport, *runs)
    assert [report["run"] for report in reports] == runs
    for report in reports:
        assert report["transport"] == transport
        int8 = {"quantization": "int8"} if "int8" in report["run"] else {}
        assert report["bits"] == alone(*report["run"].split(":")[:2], **int8), report["run"]
    if ranks == 3 and transport == "shm":
        busiest = {report["run"]: report["busiest"] for report in reports}
        assert busiest[placed] < busiest[f"{glm}:float32:batched"]
