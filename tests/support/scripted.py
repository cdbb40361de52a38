"""The server's app in this process, with replies that a test dictates and prompts that it can read."""

from dataclasses import replace

import anthropic
import openai
from starlette.testclient import TestClient

from exaone_mlx.server.access import Access
from exaone_mlx.server.app import create_app
from exaone_mlx.server.service import Service

URL = "http://127.0.0.1"
REASONING = "Think of a walrus."


class Scripted:
    def __init__(self, llm):
        self.llm, self._prepare = llm, llm.prepare
        self.reply, self.prompt = "Yes.", ""
        self.http = TestClient(create_app(Service(llm, {}), Access()), base_url=URL)
        options = {"api_key": "none", "http_client": self.http, "max_retries": 0, "_strict_response_validation": True}
        self.openai = openai.OpenAI(base_url=f"{URL}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=URL, **options)

    def prepare(self, prompt, **options):
        """A grammar that allows only the reply's tokens forces it, so the engine and the parser are real."""
        prepared, tokenizer = self._prepare(prompt, **options), self.llm.tokenizer
        self.prepared, self.prompt, self.options = prepared, tokenizer.decode(prepared.request.prompt), options
        reasoning = f"{REASONING}\n</think>\n\n" if self.prompt.endswith("<think>\n") else ""
        grammar = "start: " + " ".join(f"<[{token}]>" for token in tokenizer.encode(reasoning + self.reply))
        return replace(prepared, request=replace(prepared.request, grammar=grammar))

    def respond(self, stream=False, **fields):
        """A streamed response comes from its events, each of which the SDK validates."""
        if not stream:
            return self.openai.responses.create(model="m", **fields)
        events = list(self.openai.responses.create(model="m", stream=True, **fields))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.item for event in events if event.type == "response.output_item.done"] == events[
            -1
        ].response.output
        return events[-1].response

    def message(self, stream=False, **fields):
        fields = {"model": "m", "max_tokens": 500} | fields
        if not stream:
            return self.anthropic.messages.create(**fields)
        with self.anthropic.messages.stream(**fields) as events:
            return events.get_final_message()

    def refusal(self, path, body):
        response = self.http.post(path, json=body)
        assert response.status_code == 400, response.text
        return response.json()["error"]["message"]
