"""Prometheus metrics."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..chat.events import Stats

COUNTED = ("prompt_tokens", "cached_tokens", "generated_tokens", "drafted", "accepted")


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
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
