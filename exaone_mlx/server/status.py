"""The server's live state, for its page: numbers, and no text from any request."""

import mlx.core as mx

from ..config import Json
from .access import Access
from .metrics import COUNTED
from .service import Service


def server_status(service: Service, access: Access) -> Json:
    llm = service.llm
    prefills = [prefill for response in service.live if (prefill := response.activity.prefill)]
    return {
        "model": llm.name,
        "is_demo": llm.is_demo,
        "context_length": llm.context_length,
        "thinking": _thinks_by_default(service.defaults),
        "needs_key": bool(access.api_key),
        "alive": llm.worker.thread.is_alive(),
        "active_replies": service.active_replies,
        "prefill": {"processed": sum(p.read for p in prefills), "total": sum(p.total for p in prefills)},
        "memory_bytes": mx.get_active_memory(),
        "tokens": _token_totals(service),
    }


def _thinks_by_default(defaults: Json) -> bool:
    if defaults.get("thinking_budget") == 0:
        return False
    if defaults.get("thinking") is not None:
        return defaults["thinking"]
    template_args = defaults.get("template_args") or {}
    return bool(template_args.get("enable_thinking", True))


def _token_totals(service: Service) -> dict[str, int]:
    """Since the server started. The metrics count a reply when it ends, so those that are running are added."""
    running = [result.stats for response in service.live for result in response.activity.results]
    totals = {}
    for name in COUNTED:
        kind = name.removesuffix("_tokens")
        ended = service.metrics.registry.get_sample_value("exaone_tokens_total", {"kind": kind}) or 0
        totals[kind] = int(ended) + sum(getattr(stats, name) for stats in running)
    return totals
