"""Copying from a document as an agent quotes it, and from a prediction."""

import json

import pytest

from exaone_mlx import InputError
from exaone_mlx.engine.request import Request
from exaone_mlx.engine.speculate.copying import CopyDrafter, quoted_forms
from exaone_mlx.engine.speculate.costs import CostModel
from exaone_mlx.engine.speculate.mtp import MTPDrafter
from exaone_mlx.engine.work import NO_DRAFT
from tests.support.questions import ANSWER, QUESTION
from tools.demo.conversations import user
from tools.measure.copying import replay

LINES = [f'\tx{i} = "한{i * 7}"' for i in range(30)]
FILE = "\n".join(LINES)


@pytest.mark.parametrize("margin", ["{:6}\t", "{:6}→", "{}: ", "{:3} | ", "L{}: ", "src/a.py:{}:"])
def test_line_numbers_are_left_out(margin):
    numbered = "\n".join(margin.format(number) + line for number, line in enumerate(LINES, 1))
    assert quoted_forms(numbered, as_json=False) == [FILE]
    assert [json.loads(f'"{form}"') for form in quoted_forms(numbered, as_json=True)[1:]] == [FILE]


def test_a_diff_is_quoted_as_the_file_now_stands():
    assert quoted_forms("@@ -1 +1 @@\n a\n-b\n+c\n d\n", as_json=False) == ["@@ -1 +1 @@\na\nc\nd\n"]
    assert quoted_forms("- a list\n+ and prose", as_json=False) == []


def test_an_edit_of_a_numbered_file_takes_few_passes(demo):
    numbered = "\n".join(f"{number:6}\t{line}" for number, line in enumerate(LINES, 1))
    messages = [user("Edit it."), {"role": "tool", "content": numbered}]
    request = demo.prepare(messages, tools=[{"name": "edit"}]).request
    reply = demo.tokenizer.encode(json.dumps({"old_string": FILE}, ensure_ascii=False))

    def passes(request):
        return len(replay(CopyDrafter(demo.tokenizer.encode_text), request, reply, row_cost=0.2))

    sent_to_other_ranks = Request.from_json(json.loads(json.dumps(request.to_json())))
    assert passes(request) == passes(sent_to_other_ranks) < passes(Request(request.prompt, len(reply))) / 3


def test_a_prediction_is_drafted_from_and_changes_no_token(demo, monkeypatch):
    speculator = demo.worker.engine.speculator
    monkeypatch.setattr(CostModel, "observe", lambda *_: None)  # so that this machine's timing plays no part
    monkeypatch.setattr(speculator, "costs", CostModel())
    monkeypatch.setattr(MTPDrafter, "plan", lambda *_: NO_DRAFT)

    def ask(**options):
        return demo.chat([user(QUESTION)], temperature=0, **options)

    plain = ask()
    predicted = ask(prediction={"type": "content", "content": f"{plain.reasoning}\n</think>\n\n{ANSWER}"})
    assert predicted.tokens == ask(prediction="3.12 is bigger than 3.9.").tokens == plain.tokens
    assert predicted.stats.accepted > plain.stats.accepted + len(plain.tokens) / 4
    for wrong in (5, {"type": "content", "text": ANSWER}):
        with pytest.raises(InputError, match="prediction"):
            ask(prediction=wrong)
