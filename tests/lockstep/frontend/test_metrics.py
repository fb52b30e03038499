"""/metrics under vLLM's names, and how a scrape shares the event loop."""

import asyncio
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from lockstep.frontend import metrics
from lockstep.frontend.control.controller import Controller
from lockstep.frontend.engine_client import EngineClient
from lockstep.frontend.metrics import Metrics
from lockstep.frontend.request_metrics import Histogram
from lockstep.ranks.leader.protocol import ExpertLoad
from tests.support.processes import Server, wait_for
from tests.support.rig import prompt


def samples(text):
    found = defaultdict(list)
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            found[sample.name].append(sample)
    return found


def test_a_histogram_counts_a_value_up_to_and_at_each_bound_of_both_sets():
    histogram = Histogram("", [1, 10], [2, 10, 20])
    for value in (1, 1.5, 2, 10, 11, 21):
        histogram.observe(value)
    assert histogram.buckets([1, 10]) == [("1.0", 1), ("10.0", 4), ("+Inf", 6)]
    assert histogram.buckets([2, 10, 20]) == [("2.0", 3), ("10.0", 4), ("20.0", 5), ("+Inf", 6)]


def test_other_tasks_run_between_the_layers_of_a_large_scrape(monkeypatch):
    monkeypatch.setattr(metrics, "WORK_SECONDS", -1)
    monkeypatch.setattr(metrics, "PAUSE_SECONDS", 0)
    rows = [[10**9 * layer + expert for expert in range(256)] for layer in range(58)]

    async def scrape(load):
        engine = EngineClient()
        engine.expert_load = ExpertLoad(load)
        rendering, turns = (
            asyncio.create_task(
                Metrics(engine, Controller(engine, False), 'a "b"\\', True).render()
            ),
            0,
        )
        while not rendering.done():
            turns += 1
            await asyncio.sleep(0)
        return samples(rendering.result().decode()), turns

    (found, turns), (_, turns_without) = (asyncio.run(scrape(load)) for load in (rows, []))
    assert turns - turns_without == len(rows)
    experts = found["lockstep:expert_rows_total"]
    assert [(s.labels["layer"], s.labels["expert"], s.value) for s in experts] == [
        (str(layer), str(expert), count)
        for layer, counts in enumerate(rows)
        for expert, count in enumerate(counts)
    ]
    assert found["vllm:num_requests_waiting"][0].labels == {"model_name": 'a "b"\\', "engine": "0"}
    assert "vllm:cache_config_info" not in found  # The cache has no size yet.


@pytest.mark.slow
def test_vllms_names_report_what_was_served(granite):
    with Server(granite, "--block-size 8 --max-seq-len 256 --speculative off", ranks=1) as server:
        server.complete(prompt(20), 3)
        # The stop tokens give the choices different lengths.
        stops = {"stop_token_ids": list(range(100, 200))}
        reply = server.complete([prompt(20), prompt(5, seed=1)], 30, 1, extra=stops, n=3, seed=1)
        wait_for(lambda: server.metric("num_requests_running") == 0)
        found = samples(server.http.get("/metrics").text)

    def value(name):
        return sum(sample.value for sample in found[f"vllm:{name}"])

    lengths = [len(choice.token_ids) for choice in reply.choices]
    assert len(set(lengths)) > 2
    assert value("generation_tokens_total") == 3 + sum(lengths)
    assert value("request_max_num_generation_tokens_sum") == 3 + max(lengths[:3]) + max(lengths[3:])
    assert (value("request_params_n_count"), value("request_params_n_sum")) == (3, 7)
    assert value("request_params_max_tokens_sum") == 3 + 6 * 30
    assert value("prompt_tokens_cached_total") == value("gpu_prefix_cache_hits_total") == 3 * 16
    assert value("request_prefill_kv_computed_tokens_sum") == 4 * 20 + 3 * 5 - 3 * 16

    (cache,) = found["vllm:cache_config_info"]
    assert (cache.value, cache.labels["block_size"]) == (1, "8")
    assert int(cache.labels["num_gpu_blocks"]) * 8 == 32 * 256  # A whole context for each slot.
    for name in [name for name in found if not name.endswith("_bucket")]:
        if (ours := name.replace("vllm:", "lockstep:")) != name and ours in found:
            expected = [(each.labels | {"engine": "0"}, each.value) for each in found[ours]]
            assert [(each.labels, each.value) for each in found[name]] == expected
    bounds = [sample.labels["le"] for sample in found["vllm:e2e_request_latency_seconds_bucket"]]
    assert (bounds[0], bounds[-2:]) == ("0.3", ["7680.0", "+Inf"])
