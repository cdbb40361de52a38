"""The server's live state, for its page: numbers, and no text from any request."""

import logging

import mlx.core as mx

from ..config import Json
from ..errors import CheckpointError
from ..llm import LLM
from ..streaming.install import reader_of
from .access import Access
from .metrics import COUNTED
from .service import Service

log = logging.getLogger(__name__)


class Health:
    """Whether a request could be answered now."""

    def __init__(self, llm: LLM) -> None:
        self._engine_thread = llm.worker.thread
        self._reader = reader_of(llm.worker.engine.model)
        self._logged: str | None = None

    def problem(self) -> str | None:
        """May wait for a disk. The problem is logged when it begins, since /health needs no key and names no file."""
        problem = None if self._engine_thread.is_alive() else "the engine has stopped"
        try:
            if self._reader:
                self._reader.check_files()
        except CheckpointError as error:
            problem = str(error)
        if problem and problem != self._logged:
            log.error("%s", problem)
        self._logged = problem
        return problem


def server_status(service: Service, access: Access, problem: str | None) -> Json:
    llm = service.llm
    prefills = [prefill for response in service.live if (prefill := response.activity.prefill)]
    return {
        "model": llm.name,
        "is_demo": llm.is_demo,
        "context_length": llm.context_length,
        "thinking": _thinks_by_default(service.defaults),
        "needs_key": bool(access.api_key),
        "alive": problem is None,
        "problem": problem,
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
