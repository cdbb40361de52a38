"""Whether to reason, and for how long, in the spelling of any protocol or server."""

from pydantic import Field

from ..config import Json
from ..errors import require
from .validation import Fields, validated

THINKING_BUDGETS = {"none": 0, "minimal": 256, "low": 2048, "medium": 8192, "high": None, "xhigh": None, "max": None}
THINKING_SWITCHES = ("enable_thinking", "think", "thinking", "reasoning", "reasoning_effort", "thinking_budget")


class ThinkingField(Fields):
    """As Anthropic spells it."""

    type: str | None = None  # "disabled", or one of a growing list of ways to think


class ReasoningField(Fields):
    """As the Responses API and OpenRouter spell it."""

    effort: str | None = None
    enabled: bool | None = None
    enable: bool | None = None  # SGLang's


class Spellings(Fields):
    """Fields that clients bring from other servers and protocols."""

    enable_thinking: bool | None = None
    think: bool | str | None = None  # Ollama's: a switch or an effort
    thinking: ThinkingField = ThinkingField()
    reasoning: ReasoningField = ReasoningField()
    reasoning_effort: str | None = None
    thinking_budget: int | None = Field(default=None, ge=0)
    template_args: Json = {}


def _spellings(body: Json) -> Spellings:
    spelled_out = dict(body)
    if isinstance(body.get("thinking"), bool):
        spelled_out["thinking"] = {"type": "enabled" if body["thinking"] else "disabled"}
    if isinstance(body.get("reasoning"), bool):
        spelled_out["reasoning"] = {"enabled": body["reasoning"]}
    return validated(Spellings, spelled_out)


def thinking_options(body: Json) -> Json:
    """Where fields disagree, off wins over on, and a budget in tokens over an effort."""
    given = _spellings(body)
    switches = [given.enable_thinking, given.reasoning.enabled, given.reasoning.enable]
    efforts = [given.reasoning_effort, given.reasoning.effort]
    budgets = [given.thinking_budget]
    if given.template_args.get("enable_thinking") is False:
        switches.append(False)
    if given.thinking.type:
        switches.append(given.thinking.type != "disabled")
    if isinstance(given.think, str):
        efforts.append(given.think)
    else:
        switches.append(given.think)
    for effort in filter(None, efforts):
        switches.append(effort != "none")
        budgets.append(effort_budget(effort))

    stated = [switch for switch in switches if switch is not None]
    return {
        "thinking": all(stated) if stated else None,
        "thinking_budget": next((budget for budget in budgets if budget is not None), None),
    }


def effort_budget(effort: str) -> int | None:
    require(effort in THINKING_BUDGETS, f"the reasoning effort must be one of {', '.join(THINKING_BUDGETS)}")
    return THINKING_BUDGETS[effort]
