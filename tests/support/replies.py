"""Replies made without a model: from given text, or by a random walk through a grammar."""

import json

import numpy as np

from exaone_mlx.chat.parser import Reply
from exaone_mlx.engine.constraint import Constraint
from exaone_mlx.engine.request import Update

GO = [{"role": "user", "content": "go"}]


def result_of(prepared, tokens, finish_reason="stop"):
    reply = Reply(prepared.parser(), 1)
    reply.feed(Update(1, 0, tokens, finish_reason=finish_reason))
    return reply.result


def json_call(name, arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def xml_call(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def allows(prompter, prepared, text):
    """Whether the grammar takes `text` as a whole reply."""
    matcher = Constraint(prompter.tokenizer.grammar_vocabulary, prepared.request.grammar).matcher
    return matcher.consume_tokens(prompter.tokenizer.encode(text)) and matcher.is_accepting()


def random_result(prompter, prepared, rng, max_tokens=300):
    """What a model that knows nothing would write. It favours tokens that end something, so that most replies end."""
    tokenizer = prompter.tokenizer
    constraint = Constraint(tokenizer.grammar_vocabulary, prepared.request.grammar)
    endings = [*tokenizer.control.values(), *(tokenizer.encode(character)[0] for character in '"}],')]
    tokens, planned = [], []
    while len(tokens) < max_tokens:
        allowed = np.array(constraint.masks([]))[0]
        if not planned and rng.random() < 0.3:
            planned = tokenizer.encode(rng.choice(["\n</parameter>", "\n</parameter>", "null", "7", "[]", "{}", "\n"]))
        if planned and allowed[planned[0]]:
            token = planned.pop(0)
        else:
            planned = []
            favoured = [token for token in endings if allowed[token]]
            token = int(rng.choice(favoured if favoured and rng.random() < 0.3 else np.flatnonzero(allowed)))
        tokens.append(token)
        if token in tokenizer.stop_tokens:
            return result_of(prepared, tokens)
        constraint.advance([token])
    return result_of(prepared, tokens, "length")
