"""Prometheus metrics and the request log. Names that start with `vllm:` mean what they do in vLLM."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from coppice import Delta, Request
from coppice.request import Reuse, Times

from .errors import ApiError

log = logging.getLogger("ray.serve.coppice")  # Serve copies this to the replica's log file and to stderr

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Histogram bounds from 1 ms to 1,000 s, six for each power of ten.
_SECONDS = [*(factor * 10.0**power for power in range(-3, 3) for factor in (1, 1.5, 2, 3, 5, 7.5)), 1000]
_REASONS = ("stop", "length", "abort", "error")
_PARTS = ("verify", "draft", "prefill", "wait")
_USUAL_REFUSALS = (400, 401, 404, 413, 429, 503)


@dataclass(eq=False)
class _EngineState:
    """What the replicas report, as a collector."""

    model_name: str
    status: Mapping[str, Any] | None = None

    def collect(self) -> Iterator[Metric]:
        def one(kind: Any, name: str, meaning: str, value: float) -> Metric:
            family = kind(name, meaning, labels=["model_name"])
            family.add_metric([self.model_name], value)
            return family

        gauge = GaugeMetricFamily
        counter = CounterMetricFamily
        status = self.status
        yield one(gauge, "coppice:replicas", "Replicas that answer.", status.get("replicas", 1) if status else 0)
        if not status:
            return
        yield one(gauge, "vllm:num_requests_running", "Requests that hold a slot.", status["running"])
        yield one(gauge, "vllm:num_requests_waiting", "Requests that wait for a slot.", status["waiting"])
        if pages := status.get("pages"):
            used = 1 - status["free_pages"] / pages
            yield one(gauge, "vllm:kv_cache_usage_perc", "The share of cache pages in use, from 0 to 1.", used)
        for tier in ("host", "disk"):
            name = f"{tier}_cache_bytes"
            yield one(gauge, f"coppice:{name}", f"What the prefix cache's {tier} tier holds.", status.get(name, 0))
        if "learning_rounds" in status:
            yield one(counter, "coppice:learning_rounds", "Rounds recorded for learning.", status["learning_rounds"])
            yield one(counter, "coppice:learning_heads", "Better heads swapped in.", status["learning_heads"])
        if plain := status.get("learning_plain_tokens"):
            gain = status["learning_served_tokens"] / plain
            yield one(gauge, "coppice:learning_gain", "Recent tokens a round, over plain DDTree's.", gain)
        yield one(counter, "vllm:num_preemptions", "Requests that gave up their pages.", status["preemptions"])


class Metrics:
    def __init__(self, model_name: str) -> None:
        self._registry = CollectorRegistry()
        self._state = _EngineState(model_name)
        self._registry.register(self._state)

        def counter(name: str, meaning: str) -> Counter:
            return Counter(name, meaning, ["model_name"], registry=self._registry).labels(model_name)

        def histogram(name: str, meaning: str, buckets: Any = _SECONDS) -> Histogram:
            bounds = [round(bound, 4) for bound in buckets]
            return Histogram(name, meaning, ["model_name"], registry=self._registry, buckets=bounds).labels(model_name)

        self.first_token = histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self.gap = histogram("vllm:inter_token_latency_seconds", "Between a request's outputs, which are rounds.")
        self.per_token = histogram("vllm:request_time_per_output_token_seconds", "A request's mean, after the first.")
        self.latency = histogram("vllm:e2e_request_latency_seconds", "From arrival to the last token.")
        self.queued = histogram("vllm:request_queue_time_seconds", "From reaching the engine to the first step.")
        self.round_seconds = histogram("coppice:round_seconds", "A request's rounds, by the engine's clock.")
        by_part = Counter(
            "coppice:decode_seconds",
            "Where requests' time went after their first tokens.",
            ["model_name", "part"],
            registry=self._registry,
        )
        self.decode_seconds = {part: by_part.labels(model_name, part) for part in _PARTS}
        self.round_tokens = histogram("coppice:tokens_per_round", "Tokens that a round gave a request.", range(1, 17))
        self.tree_nodes = histogram("coppice:tree_nodes", "Nodes verified for a request.", [2**i for i in range(9)])
        self.prompt_tokens = counter("vllm:prompt_tokens", "Prompt tokens, cached or not.")
        self.output_tokens = counter("vllm:generation_tokens", "Tokens generated.")
        self.prefix_queries = counter("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.prefix_hits = counter("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        by_tier = Counter(
            "coppice:prefix_cache_tier_hits",
            "Prompt tokens that this tier gave, and faster ones would not have.",
            ["model_name", "tier"],
            registry=self._registry,
        )
        self.tier_hits = {tier: by_tier.labels(model_name, tier) for tier in ("device", "host", "disk")}
        self.drafts = counter("vllm:spec_decode_num_drafts", "Trees with at least one draft.")
        self.drafted = counter("vllm:spec_decode_num_draft_tokens", "Draft nodes verified.")
        self.accepted = counter("vllm:spec_decode_num_accepted_tokens", "Draft nodes accepted.")
        self._by_depth = Counter(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Trees whose accepted path has a draft at this depth, from 0.",
            ["model_name", "position"],
            registry=self._registry,
        )
        self._depths = [self._by_depth.labels(model_name, 0)]
        ended = Counter(
            "vllm:request_success", "Requests ended.", ["model_name", "finished_reason"], registry=self._registry
        )
        self.ended = {reason: ended.labels(model_name, reason) for reason in _REASONS}
        self._refused = Counter(
            "coppice:requests_refused",
            "Replies with an error status.",
            ["model_name", "status"],
            registry=self._registry,
        )
        for status in _USUAL_REFUSALS:  # so that a rate can be taken from the first one on
            self._refused.labels(model_name, status)

    def refused(self, route: str, error: ApiError) -> None:
        """The log gets no message and no inner part of a field's path, since those can quote the request."""
        self._refused.labels(self._state.model_name, error.status).inc()
        field = (error.param or "-").partition(".")[0]
        field = field if field.isascii() and field.isidentifier() else "-"
        log.info("refused route=%s status=%d field=%s code=%s", route, error.status, field, error.code or "-")

    def depths(self, accepted: int) -> list[Counter]:
        while len(self._depths) < accepted:
            self._depths.append(self._by_depth.labels(self._state.model_name, len(self._depths)))
        return self._depths[:accepted]

    def watch(self, request: Request) -> "Watch":
        return Watch(self, request)

    def render(self, status: Mapping[str, Any] | None) -> tuple[bytes, str]:
        """The body of /metrics and its content type. `status` is None when no replica answers."""
        self._state.status = status
        return generate_latest(self._registry), _CONTENT_TYPE


class Watch:
    """One request, from its arrival."""

    def __init__(self, metrics: Metrics, request: Request) -> None:
        self._metrics = metrics
        self._id = request.id
        self._prompt = len(request.prompt_token_ids)
        self._arrived = time.perf_counter()
        self._first = self._arrived  # when the first output came
        self._last = self._arrived  # and the latest
        self._cached = 0
        self._reuse = Reuse(0, 0, 0)
        self._tokens = 0
        self._rounds = 0
        self._round_tokens = 0  # all tokens but those that prefill gave
        self._queued: float | None = None
        self._parts = dict.fromkeys(_PARTS, 0.0)  # seconds
        self._started = False
        self._closed = False

    def see(self, delta: Delta) -> None:
        metrics = self._metrics
        now = time.perf_counter()
        tokens = len(delta.token_ids)
        if self._started:
            metrics.gap.observe(now - self._last)
        else:
            self._started = True
            self._first = now
            self._cached = delta.cached_tokens
            metrics.first_token.observe(now - self._arrived)
            metrics.prompt_tokens.inc(self._prompt)
            metrics.prefix_queries.inc(self._prompt)
            metrics.prefix_hits.inc(self._cached)
            reuse = self._reuse = delta.reuse or self._reuse
            metrics.tier_hits["device"].inc(self._cached - reuse.from_host - reuse.from_disk)
            metrics.tier_hits["host"].inc(reuse.from_host)
            metrics.tier_hits["disk"].inc(reuse.from_disk)
        if delta.times:
            self._see_times(delta.times, is_round=delta.nodes > 0)
        self._last = now
        self._tokens += tokens
        metrics.output_tokens.inc(tokens)
        came_from_a_round = delta.nodes > 0 and tokens > 0
        if not came_from_a_round:
            return
        self._rounds += 1
        self._round_tokens += tokens
        metrics.round_tokens.observe(tokens)
        metrics.tree_nodes.observe(delta.nodes)
        if delta.nodes > 1:
            metrics.drafts.inc()
            metrics.drafted.inc(delta.nodes - 1)
            metrics.accepted.inc(tokens - 1)
            for depth in metrics.depths(tokens - 1):
                depth.inc()

    def _see_times(self, times: Times, is_round: bool) -> None:
        metrics = self._metrics
        if times.queued is not None and self._queued is None:
            self._queued = times.queued
            metrics.queued.observe(times.queued)
        if not is_round:
            return
        parts = {"wait": max(times.since_last - times.step, 0)}
        if times.verifying is None:  # the step also read part of another's prompt
            parts["prefill"] = times.step
        else:
            metrics.round_seconds.observe(times.step)
            parts |= {"verify": times.verifying, "draft": times.step - times.verifying}
        for part, seconds in parts.items():
            self._parts[part] += seconds
            metrics.decode_seconds[part].inc(seconds)

    def close(self, reason: str) -> None:
        """`reason` is stop, length, abort or error; any other finish counts as stop. Only the first call counts."""
        if self._closed:
            return
        self._closed = True
        metrics = self._metrics
        seconds = time.perf_counter() - self._arrived
        metrics.ended.get(reason, metrics.ended["stop"]).inc()
        if reason not in ("abort", "error"):
            metrics.latency.observe(seconds)
            if self._tokens > 1:
                metrics.per_token.observe((self._last - self._first) / (self._tokens - 1))
        parts = {"round": sum(self._parts.values()), **self._parts}

        def mean(seconds: float) -> str:
            return f"{seconds / self._rounds * 1e3:.1f}" if self._rounds else "-"

        log.info(
            "request=%s finish=%s prompt_tokens=%d cached_tokens=%d output_tokens=%d tokens_per_round=%s "
            "first_token_seconds=%s seconds=%.3f from_host=%d from_disk=%d parted_at=%d queue_seconds=%s %s",
            self._id,
            reason,
            self._prompt,
            self._cached,
            self._tokens,
            f"{self._round_tokens / self._rounds:.2f}" if self._rounds else "-",
            f"{self._first - self._arrived:.3f}" if self._started else "-",
            seconds,
            *self._reuse,
            "-" if self._queued is None else f"{self._queued:.3f}",
            " ".join(f"{name}_ms={mean(seconds)}" for name, seconds in parts.items()),
        )
