"""What the server has done: as Prometheus metrics, and as the page's picture of the cluster."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from dllama.engine.engine import Engine
from dllama.engine.requests import Continuation, Request
from dllama.node.runner import Usage
from dllama.server.activity import Activity
from dllama.server.topology import Topology

_HISTORY_SECONDS = 120
_BUCKETS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Monitor:
    """The engine's thread writes, and replaces whole values; the event loop reads."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.generated_tokens = 0
        self.held_requests = 0  # by the event loop, until a repair is over
        self._registry = registry = CollectorRegistry()

        def counter(name: str, text: str) -> Counter:
            return Counter(name, text, namespace="dllama", registry=registry)

        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self._cached = counter("cached_tokens", "Prompt tokens found in the KV cache")
        self._drafted = counter("drafted_tokens", "Guesses that were checked")
        self._accepted = counter("accepted_tokens", "Guesses that were right")
        self._first_token = Histogram(
            "dllama_first_token_seconds", "Until a first token", buckets=_BUCKETS, registry=registry
        )
        self._activity, self._runner = Activity(), engine.runner
        self._speeds: deque[tuple[float, float]] = deque(maxlen=_HISTORY_SECONDS)
        self._sampled_at, self._sampled_tokens = time.monotonic(), 0
        self._ready = True
        self.sample(engine.runner.usage())
        registry.register(self)

    def count_request(self, request: Request) -> None:
        if not isinstance(request, Continuation):
            self._prompt.inc(0 if request.error or not request.done else request.prompt_length)
        elif request.generated:
            self._prompt.inc(request.prompt_length)
            self._cached.inc(request.reused_tokens or 0)
            self._drafted.inc(request.drafted)
            self._accepted.inc(request.accepted)
            self._first_token.observe(request.first_token_time - request.started)

    def sample(self, usage: Mapping[str, Usage]) -> None:
        now = time.monotonic()
        seconds = max(now - self._sampled_at, 1e-3)
        self._speeds.append((now, (self.generated_tokens - self._sampled_tokens) / seconds))
        if self._engine.runner is not self._runner:
            self._activity, self._runner = Activity(), self._engine.runner
        self._activity.add(usage, self._engine.health.layout.round_trips, seconds)
        self._sampled_at, self._sampled_tokens = now, self.generated_tokens

    def picture(self, ready: bool) -> dict[str, Any]:
        engine, now, (running, waiting) = self._engine, time.monotonic(), self._load()
        health = engine.health
        activity = self._activity if engine.runner is self._runner else Activity()
        return {
            "model": engine.checkpoint.name,
            "ready": ready,
            "context": engine.context,
            "running": running,
            "waiting": waiting,
            "kv_used": engine.scheduler.pools.used_share,
            **Topology(engine, activity, ready).describe(),
            "sampled_seconds": round(now - self._sampled_at, 1),
            "problem": None if ready else "; ".join(health.causes()) or None,
            "events": [(round(at - now, 1), text) for at, text in list(health.events)],
            "speeds": [(round(at - now, 1), round(speed, 1)) for at, speed in list(self._speeds)],
        }

    def families(self, ready: bool) -> Iterable[Metric]:
        self._ready = ready
        return self._registry.collect()

    def collect(self) -> Iterator[Metric]:
        (running, waiting), missing = self._load(), self._engine.health.in_state("missing")
        yield CounterMetricFamily("dllama_generated_tokens", "Tokens made", self.generated_tokens)
        for name, text, value in (
            ("ready", "0 while the cluster is being repaired", self._ready),
            ("missing_workers", "Workers that are lost or absent", len(missing)),
            ("running_replies", "Replies in prefill or decode", running),
            ("waiting_replies", "Replies in the queue", waiting),
            ("kv_used_ratio", "Pages or slots in use", self._engine.scheduler.pools.used_share),
        ):
            yield GaugeMetricFamily(f"dllama_{name}", text, value)
        for kind, field, text in (
            (CounterMetricFamily, "compute_seconds", "Time spent computing"),
            (CounterMetricFamily, "wait_seconds", "Time spent waiting for other nodes"),
            (GaugeMetricFamily, "resident_bytes", "Resident memory"),
        ):
            family = kind(f"dllama_node_{field}", text, labels=["node"])
            for node, used in self._activity.totals.items():
                family.add_metric([node], getattr(used, field))
            yield family

    def _load(self) -> tuple[int, int]:
        requests = list(self._engine.scheduler.requests)
        running = sum(request.lease is not None for request in requests)
        return running, len(requests) - running + self.held_requests
