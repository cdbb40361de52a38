"""Prometheus metrics."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ..chat.events import Stats
from ..streaming.reader import Traffic

COUNTED = ("prompt_tokens", "cached_tokens", "generated_tokens", "drafted", "accepted")


class ExpertTraffic(Collector):
    """From the pool's own totals, since replies that run together share their reads."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    def collect(self) -> Iterator[CounterMetricFamily]:
        traffic = self._traffic
        yield CounterMetricFamily("exaone_expert_hits", "Experts that a pass found in memory", traffic.hits)
        yield CounterMetricFamily("exaone_expert_misses", "Experts that a pass had to read", traffic.misses)
        yield CounterMetricFamily("exaone_expert_read_bytes", "Read from the disk", traffic.bytes_read)
        yield CounterMetricFamily("exaone_expert_wait_seconds", "Spent waiting for the disk", traffic.seconds_waited)


class Metrics:
    def __init__(self, expert_traffic: Traffic | None = None) -> None:
        self.registry = CollectorRegistry()
        if expert_traffic:
            self.registry.register(ExpertTraffic(expert_traffic))
        own: dict[str, Any] = {"namespace": "exaone", "registry": self.registry}
        self.requests = Counter("requests", "Requests answered, by status", ["status"], **own)
        self.tokens = Counter("tokens", "Tokens, by kind", ["kind"], **own)
        self.active = Gauge("active_replies", "Replies running or waiting", **own)
        self.sequences = Gauge("engine_sequences", "Sequences that the engine is running", **own)
        self.prefill = Gauge("prefill_remaining_tokens", "Of the prompts that are being prefilled", **own)
        self.memory = Gauge("memory_bytes", "Held by weights and caches", **own)
        buckets = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
        self.first_token = Histogram("first_token_seconds", "Time to first token", buckets=buckets, **own)

    def record(self, stats: Stats) -> None:
        for name in COUNTED:
            self.tokens.labels(name.removesuffix("_tokens")).inc(getattr(stats, name))
        if stats.generated_tokens:
            self.first_token.observe(stats.time_to_first_token)
