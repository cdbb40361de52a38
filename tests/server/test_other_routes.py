"""/tokenize and /detokenize, and the routes that the server lacks."""

import pytest
from tokenizers import Tokenizer

from exaone_mlx.checkpoint.files import DEMO
from tools.demo.conversations import user

TEXT = "<|user|>\n안녕, world 😀"


@pytest.mark.parametrize("name", ["content", "prompt"])
def test_text_comes_back_from_its_tokens(scripted, name):
    answer = scripted.http.post("/tokenize", json={name: TEXT}).json()
    expected = Tokenizer.from_file(str(DEMO / "tokenizer.json")).encode(TEXT, add_special_tokens=False).ids
    assert answer == {"tokens": expected, "count": len(expected), "max_model_len": scripted.llm.context_length}
    assert scripted.http.post("/detokenize", json={"tokens": expected}).json()[name] == TEXT
    as_text = scripted.http.post("/tokenize", json={name: TEXT, "parse_special": False}).json()["tokens"]
    assert expected[0] not in as_text and scripted.llm.tokenizer.decode(as_text) == TEXT


def test_messages_give_the_prompt_of_a_chat(scripted):
    body = {"messages": [user("Hello")], "chat_template_kwargs": {"enable_thinking": False}}
    tokens = scripted.http.post("/tokenize", json=body).json()["tokens"]
    assert tokens == scripted.llm.prepare([user("Hello")], thinking=False).request.prompt


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        ("/tokenize", {"text": "a"}, "give one of"),
        ("/tokenize", {"content": "a", "with_pieces": True}, "with_pieces"),
        ("/tokenize", {"content": "a" * (2**21 + 1)}, "characters"),
        ("/detokenize", {"tokens": [10**9]}, "token ids must be"),
        ("/detokenize", {"tokens": "a"}, "tokens"),
    ],
)
def test_a_bad_body_is_refused(scripted, path, body, said):
    assert said in scripted.refusal(path, body)


@pytest.mark.parametrize(
    ("path", "said"),
    [
        ("/v1/embeddings", "embedding or reranking model"),
        ("/api/embed", "embedding or reranking model"),
        ("/api/pull", "exaone-mlx setup"),
        ("/v1/batches", "exaone-mlx batch"),
        ("/v1/v1/messages", "/v1/chat/completions"),
    ],
)
def test_a_route_that_is_lacking_says_what_to_use(scripted, path, said):
    response = scripted.http.post(path, json={})
    assert response.status_code == 404 and said in response.text
