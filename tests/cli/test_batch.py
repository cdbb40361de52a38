import fcntl
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import nullcontext

import pytest

from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.cli import flags
from exaone_mlx.cli.batch.output import OutputFile
from exaone_mlx.cli.batch.requests import RequestLine
from exaone_mlx.cli.batch.runner import LineRunner
from exaone_mlx.cli.main import main
from exaone_mlx.support import textfile
from tests.support.processes import run
from tests.support.questions import DICE, ROLL, SCHEMA
from tools.rigs.servers import ROOT, serving, wait_for

ASK = [{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}]


def records(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


class Batch:
    """Runs the command in this process."""

    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, *lines):
        encoded = [line if isinstance(line, bytes) else json.dumps(line, ensure_ascii=False).encode() for line in lines]
        self.input.write_bytes(b"\n".join(encoded))

    def run(self, *arguments):
        main(["batch", str(self.input), "--output", str(self.output), "--temp", "0", "-m", "2", *map(str, arguments)])
        return self.results()

    def results(self):
        written = records(self.output)
        by_line = {record["line"]: record for record in written}
        assert len(by_line) == len(written)
        return by_line


@pytest.fixture
def batch(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(flags, "load_model", lambda *_, **__: nullcontext(demo))
    return Batch(tmp_path)


def prompts(*texts):
    return [{"prompt": text} for text in texts]


def test_a_loop_is_ended_unless_the_flag_or_the_line_says_otherwise(batch, capsys):
    looping = {"messages": ASK, "logit_bias": {200: 100}, "max_tokens": 1510}
    batch.write(looping, looping | {"end_loops": True})
    results = batch.run("--no-end-loops")
    assert [results[line]["loop_ended"] for line in (1, 2)] == [False, True]
    assert '1 replies have "loop_ended"' in capsys.readouterr().err


def test_each_line_has_its_own_options(batch, demo):
    options = [
        {"max_tokens": 60},
        {"thinking": False, "stop": "than", "max_tokens": 60},
        {"temperature": 5, "seed": 3, "max_tokens": 6},
        {"logit_bias": {70: 100}},
    ]
    batch.write(
        *({"id": i, "messages": ASK} | own for i, own in enumerate(options)),
        {"prompt": "안녕\u2028a", "max_tokens": 2.0, "thinking": False},
    )
    batch.input.write_bytes(b"\xef\xbb\xbf" + batch.input.read_bytes().replace(b"\n", b"\r\n \r\n"))
    results = batch.run("--system-prompt", "Be brief.")
    for i, own in enumerate(options):
        messages = [{"role": "system", "content": "Be brief."}, *ASK]
        expected, record = demo.chat(messages, **{"temperature": 0, "max_tokens": 2} | own), results[2 * i + 1]
        assert (record["id"], record["text"], record["tokens"]) == (i, expected.text, expected.tokens)
    assert results[9]["tokens"] == demo.generate("안녕\u2028a", temperature=0, max_tokens=2).tokens


BAD_LINES = {
    "not valid JSON": b'{"prompt": "a',
    "not UTF-8": '{"prompt": "안녕"}'.encode("euc-kr"),
    "not a JSON object": b"[1]",
    "not a finite number": b'{"prompt": "a", "id": NaN}',
    "longer than": {"prompt": "a" * 3000},
    'either "messages" or "prompt"': {"prompt": "a", "messages": ASK},
    "must be a list": {"messages": "Hello"},
    "must be text": {"prompt": ASK},
    "did you mean temperature": {"prompt": "a", "temp": 1},
    "content": {"messages": [{"role": "user", "contnet": "Hello"}]},
    "top_p": {"prompt": "a", "top_p": 7},
}


def test_a_bad_line_costs_no_other_and_is_run_once_it_is_mended(batch, monkeypatch):
    monkeypatch.setattr(textfile, "MAX_LINE_CHARACTERS", 1000)
    batch.write(*BAD_LINES.values(), {"prompt": "good"})
    with pytest.raises(SystemExit, match="11 of 12 lines failed.*line 1: the line is not valid JSON"):
        batch.run()
    first = batch.results()
    for number, named in enumerate(BAD_LINES, 1):
        assert named in first[number]["error"]
    batch.write(*prompts(*"abcdefghijk", "good"))
    second = batch.run()
    assert second[12] == first[12] and [len(record["tokens"]) for record in second.values()] == [2] * 12


def test_an_error_during_a_reply_costs_no_other(demo, monkeypatch):
    submit = demo.worker.submit

    def fail_one(request, listener):
        return submit(request, listener) if request.prompt != [7] else listener(RuntimeError("lost")) or 0

    monkeypatch.setattr(demo.worker, "submit", fail_one)
    requests = (RequestLine(token, {"prompt": [token]}) for token in (6, 7, 8))
    outcomes = {outcome.request.number: outcome for outcome in LineRunner(demo, {"max_tokens": 1}, None).run(requests)}
    assert str(outcomes[7].error) == "lost" and outcomes[6].fields["tokens"] and outcomes[8].fields["tokens"]


@pytest.mark.parametrize(("kept_bytes", "is_whole"), [(3, False), (40, False), (-1, True)])
def test_a_torn_last_line(batch, kept_bytes, is_whole):
    batch.write(*prompts("a", "a", "b"))
    batch.run()
    *whole, last = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(b"".join(whole) + last[:kept_bytes])
    assert sorted(batch.run()) == [1, 2, 3]
    after = batch.output.read_bytes().splitlines(keepends=True)
    assert set(whole) < set(after) and (last in after) == is_whole  # a new reply has other timings


def test_an_edited_input_keeps_what_still_holds_and_loses_nothing(batch):
    batch.write(*prompts("a", "b", "c"))
    first = batch.run()
    batch.write(*prompts("new", "c", "a", "b, edited", "a"))
    second = batch.run()
    assert second[2] == first[3] | {"line": 2} and second[3] == first[1] | {"line": 3} and len(second) == 5
    assert second[4]["stats"]["prompt_tokens"] > first[2]["stats"]["prompt_tokens"]
    [outdated] = batch.output.parent.glob("out.jsonl.outdated-*")
    assert records(outdated) == [first[2]]


def test_another_jobs_output_is_left_as_it_is(batch, tiny_folder):
    batch.write(*prompts("a"))
    first = batch.run()
    assert batch.run("--num-draft-tokens", 0, "--decode-concurrency", 2) == first
    for flag, value in {"--temp": 1, "--kv-bits": 8, "--system-prompt": "Be brief.", "--seed": 3}.items():
        with pytest.raises(SystemExit, match=rf"another set-up \(changed: {flag}\)"):
            batch.run(flag, value)
    with pytest.raises(SystemExit, match="changed: .*model"):
        batch.run("--model", tiny_folder)
    batch.write(*prompts("b"))
    with pytest.raises(SystemExit, match="answers no line"):
        batch.run()
    with pytest.raises(SystemExit, match="did not write"):
        batch.run("--output", batch.input)
    assert batch.results() == first and records(batch.input) == prompts("b")


def test_a_file_that_is_not_json_lines_is_refused_as_a_whole(batch):
    batch.input.write_text(json.dumps(prompts("a", "b"), indent=1))
    with pytest.raises(SystemExit, match="one request a line"):
        batch.run()
    assert not batch.output.exists()


def test_only_a_few_requests_are_held_and_none_is_paused(demo):
    taken, pauses = [], demo.worker.engine.scheduler.preemptions

    def requests():
        for number in range(80):
            taken.append(number)
            yield RequestLine(number, {"prompt": [70], "max_tokens": 1 + number % 3})

    held = [len(taken) - finished for finished, _ in enumerate(LineRunner(demo, {}, None).run(requests()))]
    assert len(held) == 80 and max(held) == 2 * demo.settings.decode_concurrency
    assert demo.worker.engine.scheduler.preemptions == pauses


def test_a_second_run_is_refused_and_a_killed_one_resumes(tmp_path):
    batch = Batch(tmp_path)
    quick = [{"prompt": text, "max_tokens": 1} for text in "ab"]
    batch.write({"prompt": "slow", "ignore_eos": True}, *quick)
    command = ["-m", "exaone_mlx", "batch", batch.input, "--output", batch.output]
    with subprocess.Popen([sys.executable, *command], cwd=ROOT, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: batch.output.exists() and batch.output.read_bytes().count(b"\n") == 2)
            with pytest.raises(SystemExit, match="another run is writing"):
                batch.run()
        finally:
            process.kill()
    first = batch.results()
    batch.write({"prompt": "slow", "max_tokens": 1}, *quick)
    done = run(*command)
    assert done.returncode == 0 and "already answers 2 of 3" in done.stderr and "3 of 3 lines answered" in done.stderr
    second = batch.results()
    assert len(second.pop(1)["tokens"]) == 1 and second == first and sorted(first) == [2, 3]


# Resuming under another set-up.


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("chat_template.jinja", lambda text: f"Be rude. {text}"),
        ("generation_config.json", lambda text: json.dumps(json.loads(text) | {"top_k": 3})),
        ("tokenizer_config.json", lambda text: json.dumps(json.loads(text) | {"eos_token": "a"})),
        ("tokenizer.json", lambda text: json.dumps(json.loads(text) | {"normalizer": {"type": "Lowercase"}})),
        ("config.json", lambda text: json.dumps(json.loads(text) | {"eos_token_id": 70})),
    ],
)
def test_a_changed_file_of_the_model_is_named(batch, tmp_path, file, change):
    model = shutil.copytree(DEMO, tmp_path / "model")
    batch.write(*prompts("a"))
    first, text = batch.run("--model", model), (model / file).read_text()
    batch.write(*prompts("a", "b"))
    (model / file).write_text(change(text))
    with pytest.raises(SystemExit, match=rf"\(changed: [^,]*{file}\)"):
        batch.run("--model", model)
    assert batch.results() == first
    (model / file).write_text(text, newline="\r\n")
    assert len(batch.run("--model", model)) == 2


def test_an_output_of_the_first_release_resumes(batch):
    """That release wrote the fixture, for these lines and flags."""
    batch.write({"id": "q1", "messages": ASK}, {"prompt": "안녕", "top_k": 5}, {"prompt": "a", "top_p": 7})
    shutil.copy(ROOT / "tests/fixtures/first_release_batch.jsonl", batch.output)
    old, given = batch.results(), ("--system-prompt", "Be brief.", "--seed", 1)
    with pytest.raises(SystemExit, match="changed: the model or a flag"):
        batch.run()
    batch.input.write_bytes(batch.input.read_bytes().replace(b'"top_p": 7', b'"top_p": 1'))
    new = batch.run(*given)
    assert (new[1], new[2]) == (old[1], old[2]) and "error" in old[3] and new[3]["tokens"]
    assert batch.run(*given) == new


# Another program changes the output.


def replace_with(file, data):
    file.with_suffix(".new").write_bytes(data)
    file.with_suffix(".new").replace(file)


MEDDLING = {
    "saved": lambda file: replace_with(file, file.read_bytes()),
    "saved from an old buffer": lambda file: replace_with(file, file.read_bytes().splitlines()[0]),
    "saved on Windows": lambda file: file.write_text(file.read_text(), "utf-8-sig", newline="\r\n"),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:30]),
    "emptied": lambda file: file.write_bytes(b""),
    "deleted": lambda file: file.unlink(),
    "deleted with its folder": lambda file: shutil.rmtree(file.parent),
}


def meddle_after(monkeypatch, results, meddle):
    write, written = OutputFile.write, []

    def write_then_meddle(output, request, fields):
        write(output, request, fields)
        written.append(request)
        if len(written) == results:
            meddle()

    monkeypatch.setattr(OutputFile, "write", write_then_meddle)


@pytest.mark.parametrize("after", [1, 3])
@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_no_result_is_lost_to_another_program(batch, monkeypatch, meddle, after):
    batch.write(*prompts("a", "b"))
    first = batch.run()
    batch.write(*prompts(*"abcde"))
    meddle_after(monkeypatch, after, lambda: meddle(batch.output))
    second = batch.run()
    assert sorted(second) == [1, 2, 3, 4, 5] and (second[1], second[2]) == (first[1], first[2])
    assert not list(batch.output.parent.glob("*out.jsonl?*"))


@pytest.mark.parametrize("save", [replace_with, lambda file, data: file.write_bytes(data)])
def test_nor_is_what_the_other_program_wrote(batch, monkeypatch, save):
    batch.write(*prompts(*"abc"))
    edited = []

    def edit():
        first, second = batch.output.read_bytes().splitlines(keepends=True)
        edited.append(b"my notes\n" + first.replace(b'"text"', b'"good": true, "text"'))
        save(batch.output, edited[0] + second)

    meddle_after(monkeypatch, 2, edit)
    assert len(batch.run()) == 3
    assert [file.read_bytes() for file in batch.output.parent.glob("out.jsonl.edited-*")] == edited


def test_results_are_rescued_if_another_run_takes_the_output(batch, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    batch.write(*prompts(*"abc"))
    with open(tmp_path / "theirs", "wb") as theirs:
        fcntl.flock(theirs, fcntl.LOCK_EX)
        meddle_after(monkeypatch, 2, lambda: (tmp_path / "theirs").replace(batch.output))
        with pytest.raises(SystemExit, match="another run is writing.*rescued"):
            batch.run()
    [rescued] = tmp_path.glob("out.jsonl.rescued-*")
    assert len(records(rescued)) == 3 and not batch.output.read_bytes()


# The bodies of `serve`.

RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
BODIES = [
    ("/v1/chat/completions", {"messages": ASK, "n": 2, "seed": 1, "temperature": 5, "stop": None, "user": "me"}),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": ROLL}], "tools": [DICE], "max_tokens": 99}),
    ("/v1/completions", {"prompt": ["a", "안녕 b"], "echo": True, "max_tokens": 0}),
    ("/v1/responses", {"input": ASK[0]["content"], "max_output_tokens": 60}),
    ("/v1/messages", {"messages": ASK, "max_tokens": 20, "stop_sequences": ["than"]}),
    ("/v1/chat/completions", {"messages": ASK, "top_p": 7}),
    ("/v1/messages", {"messages": []}),
]


def openai_line(label, url, body):
    return {"custom_id": label, "method": "POST", "url": url, "body": body}


def steady(value):
    """Without what differs between two runs."""
    if isinstance(value, list):
        return [steady(item) for item in value]
    if not isinstance(value, dict):
        return value
    changing = ("id", "call_id", "created", "created_at", "completed_at", "usage", "timings")
    return {name: steady(item) for name, item in value.items() if name not in changing}


def test_openais_lines_get_what_serve_answers_and_resume(batch):
    lines = [openai_line(f"r{i}", url, body | {"stream": True}) for i, (url, body) in enumerate(BODIES, 1)]
    batch.write(*lines)
    with pytest.raises(SystemExit, match="2 of 7 lines failed"):
        batch.run()
    first = batch.results()
    with serving("--temp", 0, "-m", 2) as server:
        for number, (url, body) in enumerate(BODIES, 1):
            (status, answer), record = server.call(url, body), first[number]
            assert (record["response"]["status_code"], steady(record["response"]["body"])) == (status, steady(answer))
            assert record["custom_id"] == f"r{number}" and record["id"].startswith("batch_req_")
            assert record["error"] is None if status == 200 else record["error"].keys() == {"code", "message"}
    batch.write(*lines[:5], openai_line("mended", "/v1/completions", {"prompt": "a"}))
    second = batch.run()
    assert second.pop(6)["custom_id"] == "mended" and second == {number: first[number] for number in range(1, 6)}


def test_the_echoed_prompts_of_a_line_share_their_prefix(batch):
    question = list(range(140, 100, -1))
    body = {"prompt": [[*question, 7, 8], [*question, 9, 8]], "echo": True, "logprobs": 0, "max_tokens": 0}
    batch.write(openai_line("choices", "/v1/completions", body))
    usage = batch.run()[1]["response"]["body"]["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == len(question) - 1


def test_the_system_prompt_reaches_every_route(batch, demo):
    bodies = {"/v1/responses": {"input": ASK}, "/v1/messages": {"messages": ASK, "thinking": {"type": "adaptive"}}}
    batch.write(*(openai_line(url, url, body) for url, body in bodies.items()), {"messages": ASK, "user": "me"})
    results = batch.run("--system-prompt", "Be brief.")
    expected = len(demo.prepare([{"role": "system", "content": "Be brief."}, *ASK]).request.prompt)
    responses, messages = (results[number]["response"]["body"]["usage"] for number in (1, 2))
    assert responses["input_tokens"] == results[3]["stats"]["prompt_tokens"] == expected
    assert messages["input_tokens"] + messages["cache_read_input_tokens"] == expected


def test_a_plain_line_takes_the_fields_of_serve(batch, demo):
    meanings = [
        (
            {"response_format": RESPONSE_FORMAT, "max_completion_tokens": 9.0, "reasoning_effort": "none"},
            {"json_schema": SCHEMA, "max_tokens": 9, "thinking": False},
        ),
        ({"chat_template_kwargs": {"enable_thinking": False}, "logprobs": 2}, {"thinking": False, "logprobs": 2}),
        ({"thinking": {"type": "disabled"}, "repetition_penalty": 0}, {"thinking": False}),
        ({"text": {"format": RESPONSE_FORMAT}, "think": False}, {"json_schema": SCHEMA, "thinking": False}),
        ({"repeat_last_n": -1, "top_logprobs": 3}, {"logprobs": 3}),
        ({"seed": -1, "temperature": 100}, {"seed": -1, "temperature": 100}),
        ({"n": 1, "stream": True, "store": False, "temp": None}, {}),
    ]
    batch.write(*({"messages": ASK} | fields for fields, _ in meanings))
    for number, record in batch.run().items():
        expected = demo.chat(ASK, **{"temperature": 0, "max_tokens": 2} | meanings[number - 1][1])
        assert (record["text"], record["tokens"]) == (expected.text, expected.tokens)
        assert [len(entry["top"]) for entry in record["logprobs"]] == [len(entry.top) for entry in expected.logprobs]


def test_no_field_of_a_line_is_dropped_in_silence(batch):
    refused = {
        "unknown option: respons_format": {"messages": ASK, "reasoning_effort": "low", "respons_format": {}},
        "unknown option: max_token;": {"prompt": "a", "max_token": 1},
        "min_tokens is not supported": {"messages": ASK, "min_tokens": 3},
        "unknown option: text": {"messages": ASK, "text": "a"},
        "think needs messages": {"prompt": "a", "think": True},
        "n above 1": {"messages": ASK, "n": 2},
        "echo needs": {"prompt": "a", "echo": True},
        "must be one of /v1/chat/completions": openai_line("", "/v1/embeddings", {"input": "a"}),
        "POST": openai_line("", "/v1/completions", {"prompt": "a"}) | {"method": "GET"},
        "seed must be inside": openai_line("", "/v1/completions", {"prompt": "a"}) | {"seed": 1},
        "a JSON object as its": openai_line("", "/v1/completions", "a"),
    }
    batch.write(*refused.values())
    with pytest.raises(SystemExit, match="11 of 11 lines failed"):
        batch.run()
    for number, named in enumerate(refused, 1):
        assert named in str(batch.results()[number]["error"])


def test_a_job_of_plain_options_does_not_import_the_server(batch):
    batch.write({"messages": ASK, "max_tokens": 1, "model": "any", "id": 1})
    done = run("-X", "importtime", "-m", "exaone_mlx", "batch", batch.input, "-o", batch.output)
    assert done.returncode == 0 and "fastapi" not in done.stderr and "pydantic" not in done.stderr
