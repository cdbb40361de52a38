import json
import subprocess
import sys
from contextlib import nullcontext

import pytest

from exaone_mlx import textfile
from exaone_mlx.cli import flags
from exaone_mlx.cli.batch_job.requests import Request
from exaone_mlx.cli.batch_job.runner import Runner
from exaone_mlx.cli.main import main
from tests.processes import run
from tools.servers import ROOT, wait_for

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


def test_each_line_has_its_own_options(batch, demo):
    options = [
        {"max_tokens": 60},
        {"thinking": False, "stop": "than", "max_tokens": 60},
        {"temperature": 5, "seed": 3, "max_tokens": 6},
        {"logit_bias": {70: 100}},
    ]
    batch.write(
        *({"id": i, "messages": ASK} | own for i, own in enumerate(options)),
        {"prompt": "안녕\u2028a", "max_tokens": 2.0},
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
    'no "content"': {"messages": [{"role": "user", "contnet": "Hello"}]},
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
    requests = (Request(token, {"prompt": [token]}) for token in (6, 7, 8))
    outcomes = {request.number: outcome for request, outcome in Runner(demo, {"max_tokens": 1}, None).run(requests)}
    assert str(outcomes[7]) == "lost" and outcomes[6].tokens and outcomes[8].tokens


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
    for arguments in (["--temp", 1], ["--model", tiny_folder], ["--kv-bits", 8]):
        with pytest.raises(SystemExit, match="another model or other options"):
            batch.run(*arguments)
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
    taken, pauses = [], demo.worker.engine.scheduler.pauses

    def requests():
        for number in range(80):
            taken.append(number)
            yield Request(number, {"prompt": [70], "max_tokens": 1 + number % 3})

    held = [len(taken) - finished for finished, _ in enumerate(Runner(demo, {}, None).run(requests()))]
    assert len(held) == 80 and max(held) == 2 * demo.settings.decode_concurrency
    assert demo.worker.engine.scheduler.pauses == pauses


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
