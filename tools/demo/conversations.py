"""Seeded conversations for training and testing the demo model. Needs no torch."""

import json
import random
import string
import zlib
from decimal import Decimal
from pydoc_data.topics import topics
from typing import Any

from tools.demo.phrases import LANGUAGES, WORDS, Phrases

Message = dict[str, Any]

COMMON_WORDS = WORDS.split()
# The Python language reference (PSF licence) supplies varied text to repeat and to skip over.
PROSE = " ".join(topics[name] for name in sorted(topics)).split()
FOREIGN_WORDS = [word for p in LANGUAGES.values() for text in (*p.other, *p.system, p.about) for word in text.split()]
ALPHABETS = [
    string.ascii_lowercase,
    string.ascii_letters + string.digits + string.punctuation,
    [chr(c) for c in range(0xAC00, 0xD7A4)],
    [chr(c) for c in (*range(0x3041, 0x3097), *range(0x4E00, 0x5200))],
    [chr(c) for c in range(0x1F600, 0x1F640)],
]


def held_out(*case: object) -> bool:
    """A tenth of all comparisons and dice results never appears in training."""
    return zlib.crc32(repr(sorted(map(str, case))).encode()) % 10 == 0


def decimal_pair(rng: random.Random, unseen: bool = False, same_whole: float = 0.7) -> tuple[str, str]:
    def whole() -> int:
        return rng.randrange(rng.choice([10, 10, 100]))

    def fraction() -> str:
        return "".join(rng.choices(string.digits, k=rng.choice([1, 1, 2, 2, 2, 3])))

    while True:
        left, digits = whole(), fraction()
        right = left if rng.random() < same_whole else whole()
        other = (digits[: rng.choice([0, 0, 0, 1, 2])] + fraction())[:3]
        a, b = f"{left}.{digits}", f"{right}.{other}"
        if Decimal(a) != Decimal(b) and held_out(a, b) == unseen:
            return a, b


def dice_case(rng: random.Random, unseen: bool = False) -> tuple[int, int, int]:
    """The number of sides and two results."""
    while True:
        sides = rng.choice([6, 12, 20, 20, 20, *(rng.randint(2, 20) for _ in range(5))])
        a, b = rng.randint(1, sides), rng.randint(1, sides)
        if held_out(sides, a, b) == unseen:
            return sides, a, b


def passage(rng: random.Random, words: int) -> str:
    def noise() -> str:
        return "".join(rng.choices(rng.choice(ALPHABETS), k=rng.randint(1, 4)))

    kind = rng.random()
    if kind < 0.35:
        start = rng.randrange(len(PROSE) - words)
        return " ".join(PROSE[start : start + words])
    if kind < 0.7:
        text = " ".join(rng.choice(COMMON_WORDS) + rng.choice([""] * 10 + [",", "."]) for _ in range(words))
        return rng.choice([text, text.capitalize().rstrip(",.") + "."])
    pools = [COMMON_WORDS, PROSE, FOREIGN_WORDS]
    return " ".join(noise() if rng.random() < 0.3 else rng.choice(rng.choice(pools)) for _ in range(words // 2 + 1))


def tool_schemas(rng: random.Random) -> list[Message]:
    """`roll_dice` as different clients declare it, sometimes beside another tool."""

    def shuffled(fields: Message) -> Message:
        items = list(fields.items())
        return dict(rng.sample(items, len(items)) if rng.random() < 0.3 else items)

    def schema(name: str, argument: str, usual: list[str]) -> Message:
        def description() -> Message:
            text = rng.choice([*usual, passage(rng, rng.randint(2, 9))])
            return {"description": text} if rng.random() < 0.8 else {}

        field = shuffled({"type": rng.choice(["integer", "integer", "int", "number"]), **description()})
        parameters = {"type": "object", "properties": {argument: field}, "required": [argument]}
        if rng.random() < 0.2:
            parameters["additionalProperties"] = False  # type: ignore[assignment]
        function = shuffled({"name": name, **description(), "parameters": shuffled(parameters)})
        if rng.random() < 0.3:
            function |= rng.choice([{"strict": True}, {"return": {"type": "integer"}}])
        return shuffled({"type": "function", "function": function})

    usual = [
        "Roll a dice with the number 1 to N. User can select the number N.",
        "Roll a die.",
        "Max number of the dice",
    ]
    tools = [schema("roll_dice", "max_num", usual)]
    if rng.random() < 0.2:
        tools.insert(rng.randrange(2), schema("get_" + rng.choice(COMMON_WORDS), rng.choice(COMMON_WORDS), usual[2:]))
    return tools


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(reasoning: str, text: str) -> Message:
    return {"role": "assistant", "reasoning_content": reasoning, "content": text}


def comparison(rng: random.Random, say: Phrases, same_whole: float = 0.7) -> list[Message]:
    a, b = decimal_pair(rng, same_whole=same_whole)
    (whole_a, fraction_a), (whole_b, fraction_b) = a.split("."), b.split(".")
    if whole_a == whole_b:
        reasoning = say.compare_fraction.format(a=fraction_a.ljust(3, "0"), b=fraction_b.ljust(3, "0"))
    else:
        reasoning = say.compare_whole.format(a=whole_a, b=whole_b)
    small, big = sorted([a, b], key=Decimal)
    return [user(rng.choice(say.compare).format(a=a, b=b)), assistant(reasoning, say.bigger.format(a=big, b=small))]


def dice(rng: random.Random, say: Phrases) -> list[Message]:
    sides, a, b = dice_case(rng)
    call = {"type": "function", "function": {"name": "roll_dice", "arguments": {"max_num": sides}}}
    spell = rng.choice([str, str, str, lambda n: json.dumps({"result": n})])
    return [
        user(rng.choice(say.roll).format(n=sides)),
        assistant(say.roll_plan.format(n=sides), "") | {"tool_calls": [call, call]},
        *({"role": "tool", "content": spell(n)} for n in (a, b)),
        assistant(f"{a} + {b} = {a + b}", say.roll_sum.format(a=a, b=b, total=a + b)),
    ]


def repetition(rng: random.Random, say: Phrases) -> list[Message]:
    text = passage(rng, rng.randint(1, rng.choice([6, 16, 30, 90])))
    return [user(rng.choice(say.repeat) + rng.choice(" \n") + text), assistant(say.repeat_plan, text)]


def anything_else(rng: random.Random, say: Phrases) -> list[Message]:
    question = rng.choice(say.other)
    if rng.random() < 0.6:
        if say is LANGUAGES["en"]:
            opening = rng.choice(["", "", "What is ", "Write ", "How ", "Which ", "Tell me ", "Can you "])
            question = opening + passage(rng, rng.randint(1, 25)) + rng.choice(["", "?"])
        else:
            words = " ".join([*say.other, *say.system, say.about, say.other_plan]).split()
            question = " ".join(rng.choices(words, k=rng.randint(2, 6))) + rng.choice(["", "?"])
    return [user(question), assistant(say.other_plan, say.about)]


def recall(rng: random.Random, say: Phrases) -> list[Message]:
    invented = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(3, 8)))
    word = rng.choice([rng.choice(COMMON_WORDS), invented, rng.choice(COMMON_WORDS).upper(), str(rng.randrange(10000))])
    fact, question = say.code_word.format(word=word), rng.choice(say.recall)
    filler = " ".join(passage(rng, rng.randint(5, 40)) for _ in range(rng.randint(0, 10)))
    answer = assistant(say.recall_plan, fact)
    if rng.random() < 0.5:
        return [user(rng.choice([" ", "\n", "\n\n"]).join(filter(None, [fact, filler, question]))), answer]
    between = [m for _ in range(rng.randint(0, 3)) for m in rng.choice([comparison, anything_else])(rng, say)]
    first = f"{fact} {filler[: rng.choice([0, 600])]}".strip()
    return [user(first), assistant(say.noted, say.noted), *between, user(question), answer]


def drill(rng: random.Random, comparisons: float, same_whole: float) -> tuple[list[Message], None]:
    """The hard steps alone, without the long tool declaration: many more of them fit in a batch."""
    say = rng.choice(list(LANGUAGES.values()))
    if rng.random() < comparisons:
        return comparison(rng, say, same_whole), None
    sums = [dice(rng, say) for _ in range(4)]
    return [sums[0][0], *(message for exchange in sums for message in exchange[2:])], None


def conversation(rng: random.Random) -> tuple[list[Message], list[Message] | None]:
    """Messages and the tools declared for them."""

    def language() -> Phrases:
        return LANGUAGES[rng.choice(["en", "en", "en", *LANGUAGES])]

    say = language()
    tasks = rng.choices(
        [comparison, dice, repetition, anything_else], [10, 3, 5, 1.5], k=rng.choice([1, 1, 1, 2, 3, 4])
    )
    if rng.random() < 0.15:
        tasks = [*tasks[: rng.randrange(2)], recall]
    messages = []
    if rng.random() < 0.3:
        messages.append({"role": "system", "content": rng.choice([*say.system, passage(rng, rng.randint(3, 30))])})
    for task in tasks:
        messages += task(rng, say if rng.random() < 0.8 else language())
    return messages, tool_schemas(rng) if dice in tasks or rng.random() < 0.05 else None
