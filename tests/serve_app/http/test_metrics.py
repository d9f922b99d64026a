"""The metrics and the request log, fed by hand."""

import json
import logging
import re

from coppice import Delta, Request
from coppice.request import Reuse, Times
from serve_app.http import metrics as module
from serve_app.http.metrics import Metrics
from tests.checkpoints import ROOT
from tests.serve_app.prometheus import samples

STATUS = {"replicas": 2, "running": 3, "waiting": 4, "pages": 80, "free_pages": 20, "preemptions": 5}
STATUS |= {"learning_rounds": 900, "learning_heads": 2, "learning_served_tokens": 60, "learning_plain_tokens": 48}


def test_a_request_is_counted_and_logged_once(caplog, monkeypatch):
    monkeypatch.setattr(module.log, "handlers", [caplog.handler])
    monkeypatch.setattr(module.log, "propagate", False)
    caplog.set_level(logging.INFO, module.log.name)
    metrics = Metrics("m")
    watch = metrics.watch(Request("r", [7] * 100))
    watch.see(Delta("r", [1], None, 0, cached_tokens=64, reuse=Reuse(40, 16, 70), times=Times(3, 1, queued=2)))
    for tokens, nodes, verifying in ((4, 16, 0.75), (2, 8, 0.75), (1, 1, None)):
        watch.see(Delta("r", [1] * tokens, None, nodes, times=Times(1.25, 1, verifying=verifying)))
    watch.close("length")
    watch.close("abort")
    metrics.watch(Request("gone", [7])).close("abort")
    wanted = {
        "vllm:time_to_first_token_seconds_count": 1,
        "vllm:inter_token_latency_seconds_count": 3,
        "vllm:e2e_request_latency_seconds_count": 1,
        "vllm:request_queue_time_seconds_sum": 2,
        "coppice:round_seconds_sum": 2,
        "coppice:decode_seconds_total verify": 1.5,
        "coppice:decode_seconds_total draft": 0.5,
        "coppice:decode_seconds_total prefill": 1,
        "coppice:decode_seconds_total wait": 0.75,
        "vllm:prompt_tokens_total": 100,
        "vllm:generation_tokens_total": 8,
        "vllm:prefix_cache_hits_total": 64,
        "coppice:prefix_cache_tier_hits_total device": 8,
        "coppice:prefix_cache_tier_hits_total host": 40,
        "coppice:prefix_cache_tier_hits_total disk": 16,
        "coppice:host_cache_bytes": 999,
        "vllm:spec_decode_num_drafts_total": 2,
        "vllm:spec_decode_num_draft_tokens_total": 22,
        "vllm:spec_decode_num_accepted_tokens_total": 4,
        "vllm:spec_decode_num_accepted_tokens_per_pos_total 0": 2,
        "vllm:spec_decode_num_accepted_tokens_per_pos_total 2": 1,
        "coppice:tokens_per_round_sum": 7,
        "coppice:tree_nodes_sum": 25,
        "vllm:request_success_total length": 1,
        "vllm:request_success_total abort": 1,
        "vllm:num_requests_waiting": 4,
        "vllm:kv_cache_usage_perc": 0.75,
        "vllm:num_preemptions_total": 5,
        "coppice:replicas": 2,
        "coppice:learning_rounds_total": 900,
        "coppice:learning_heads_total": 2,
        "coppice:learning_gain": 1.25,
    }
    seen = samples(metrics.render(STATUS | {"host_cache_bytes": 999})[0].decode())
    assert {name: seen[name] for name in wanted} == wanted
    first, second = caplog.messages
    assert first.startswith("request=r finish=length prompt_tokens=100 cached_tokens=64 output_tokens=8 ")
    assert "tokens_per_round=2.33" in first and "finish=abort" in second
    assert " from_host=40 from_disk=16 parted_at=70 queue_seconds=2.000 " in first
    assert first.endswith(" round_ms=1250.0 verify_ms=500.0 draft_ms=166.7 prefill_ms=333.3 wait_ms=250.0")


def test_with_no_replica_the_gauges_are_absent_rather_than_stale():
    metrics = Metrics("m")
    metrics.render(STATUS)
    seen = samples(metrics.render(None)[0].decode())
    assert seen["coppice:replicas"] == 0 and "vllm:num_requests_running" not in seen


def test_the_dashboard_and_the_docs_name_the_metrics_that_there_are():
    def named(text):
        return set(re.findall(r"(?:vllm|coppice):\w+", text))

    def families(names):
        return {re.sub(r"_(bucket|sum|count|created|total)$", "", name) for name in names}

    real = named(" ".join(samples(Metrics("m").render(STATUS)[0].decode())))
    dashboard = json.loads((ROOT / "docs/grafana.json").read_text())
    queries = [named(target["expr"]) for panel in dashboard["panels"] for target in panel["targets"]]
    assert queries and all(names and names <= real for names in queries)
    assert families(named((ROOT / "docs/metrics.md").read_text())) == families(real)
