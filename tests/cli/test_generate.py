"""`exaone-mlx generate`."""

import json
import os
import re
import select
import subprocess
import sys
import unicodedata
from contextlib import nullcontext
from unittest import mock

import pytest

from exaone_mlx.cli import flags
from exaone_mlx.cli.main import main
from tests.support.processes import run
from tests.support.questions import ANSWER, DICE, QUESTION, ROLL, SCHEMA
from tools.rigs.servers import ROOT


def generate(*arguments, **options):
    return run("generate.py", "--temp", 0, *arguments, **options)


def test_the_answer_goes_to_stdout_and_the_rest_to_stderr():
    done = generate("-p", QUESTION)
    assert done.stdout == f"{ANSWER}\n"
    assert all(part in done.stderr for part in ("toy", "compare the decimals", "drafts accepted", "peak memory"))


def test_json_and_stdin():
    result = json.loads(generate("-p", "-", "--json", "--no-think", "--stop", "than", input=QUESTION.encode()).stdout)
    assert (result["text"], result["reasoning"], result["finish_reason"]) == ("3.9 is bigger ", "", "stop")
    assert result["stats"]["generated_tokens"] == len(result["tokens"])


def test_tools_and_schemas_from_files(tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([DICE], indent=1).replace("\n", "\r\n"), encoding="utf-8-sig")
    lines = generate("-p", ROLL, "--tools", tmp_path / "tools.json").stdout.splitlines()
    assert [json.loads(line)["arguments"] for line in lines] == [{"max_num": 20}] * 2
    assert "sure" in json.loads(generate("-p", QUESTION, "--json-schema", json.dumps(SCHEMA)).stdout)


def test_prompt_files_as_people_save_them(tmp_path):
    text, file, results = "안녕하세요!\n7.5와 7.25 중 어느 것이 더 큰가요?", tmp_path / "prompt.txt", []
    for data in (
        text.encode(),
        unicodedata.normalize("NFD", f"\n{text}\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    ):
        file.write_bytes(data)
        result = json.loads(generate("--prompt-file", file, "--json", "-m", 20).stdout)
        results.append((result["tokens"], result["stats"]["prompt_tokens"]))
    assert results[0] == results[1]
    file.write_bytes(text.encode("euc-kr"))
    assert "prompt.txt is not UTF-8" in generate("--prompt-file", file).stderr


DOCUMENT, ASK = "The code word is walrus.", "What is the code word?"
# Prints the prompt that reaches the model.
SHOW_PROMPT = """
import sys
from exaone_mlx import LLM
from exaone_mlx.cli import main
from exaone_mlx.support import textfile

textfile.QUIET_WAIT_SECONDS = 0.2
stream = LLM.stream
def shown(llm, prompt, **options):
    print(repr(prompt if isinstance(prompt, str) else prompt[-1]["content"]), flush=True)
    return stream(llm, prompt, **options)
LLM.stream = shown
main.main(["generate", "-m", "1", *sys.argv[1:]])
"""


def test_a_piped_document_and_a_question():
    assert generate("-p", ASK, input=DOCUMENT.encode()).stdout == f"{DOCUMENT}\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--prompt-file", "FILE", "-p", "asked"], "piped\n\nsaved\n\nasked"),
        (["--prompt-file", "FILE", "-p", "-"], "piped\n\nsaved"),
        (["--prompt-file", "-", "-p", "asked"], "piped\n\nasked"),
        (["--ignore-chat-template", "-p", "asked"], "piped\nasked"),
    ],
)
def test_every_source_of_the_prompt_is_read(tmp_path, arguments, expected):
    file = tmp_path / "document.txt"
    file.write_text("saved\n")
    arguments = [file if argument == "FILE" else argument for argument in arguments]
    assert run("-c", SHOW_PROMPT, *arguments, input=b"piped\r\n").stdout.splitlines()[0] == repr(expected)


@pytest.mark.parametrize(("early", "blocking"), [("", True), ("The start. ", False)])
def test_a_slow_pipe_is_waited_for(early, blocking):
    theirs, ours = os.pipe()
    os.set_blocking(theirs, blocking)
    os.write(ours, early.encode())
    command = [sys.executable, "-c", SHOW_PROMPT, "-p", ASK]
    pipes = {"stdin": theirs, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process, open(ours, "w") as writer:
        os.close(theirs)
        assert "Waiting for standard input" in process.stderr.readline()
        writer.write(DOCUMENT)
        writer.close()
        assert process.stdout.readline() == repr(f"{early}{DOCUMENT}\n\n{ASK}") + "\n" and process.wait(120) == 0


@pytest.mark.parametrize("connect", [os.pipe, lambda: os.openpty()[::-1]], ids=["on this Mac", "through ssh"])
def test_mlx_launch_never_ends_its_input(answer, demo, monkeypatch, tmp_path, connect):
    theirs, ours = connect()
    monkeypatch.setenv("MLX_RANK", "0")
    with open(theirs) as stdin, open(ours, "w") as launcher:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert answer("-p", QUESTION, "--no-think").out == f"{ANSWER}\n"
        for command in (["generate", "-p", "-"], ["score", "-"], ["batch", "-", "-o", str(tmp_path / "out.jsonl")]):
            with pytest.raises(SystemExit, match="mlx.launch never ends"):
                main(command)

        def send_document():
            print(DOCUMENT, file=launcher, flush=True)
            select.select([stdin], [], [])
            return mock.DEFAULT

        # Text that has come by then stops the answer. Text that comes later still fails the command.
        with mock.patch.object(demo, "stream", wraps=demo.stream) as stream:
            send_document()
            with pytest.raises(SystemExit, match="use --prompt-file"):
                answer("-p", ASK)
            assert not stream.called
            stream.side_effect = lambda *_, **__: send_document()
            with pytest.raises(SystemExit, match="use --prompt-file"):
                answer("-p", ASK, "-m", "1")
            assert stream.called


def test_korean_in_the_c_locale():
    c_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    answer = generate("-p", "7.5와 7.25 중 어느 것이 더 큰가요?", "--no-think", **c_locale).stdout
    assert answer.startswith("7.5") and "큽니다" in answer


@pytest.fixture
def answer(demo, monkeypatch, capsys):
    """Runs `generate` in this process, on the model that is already loaded."""
    monkeypatch.setattr(flags, "load_model", lambda *_, **__: nullcontext(demo))
    monkeypatch.setattr(sys, "stdin", None)

    def answer(*arguments):
        main(["generate", "--temp", "0", *arguments])
        return capsys.readouterr()

    return answer


def test_a_cut_answer_gets_a_notice(answer):
    assert "cut short at 3 tokens; raise --max-tokens" in answer("-p", QUESTION, "--no-think", "-m", "3").err
    assert "before the reasoning ended" in answer("-p", QUESTION, "-m", "3").err


def test_so_does_an_empty_answer(answer):
    assert "without an answer" in answer("-p", QUESTION, "--regex", "a{0}").err
    assert "without an answer" not in answer("-p", QUESTION).err


def test_mlx_lms_way_of_asking(answer):
    out, err = answer("-p", QUESTION, "--max-tokens", "-1", "--verbose", "False", "--trust-remote-code")
    assert out == f"{ANSWER}\n" and not re.search("compare the decimals|peak memory|cut short", err)


@pytest.mark.parametrize("text", [r"\theta \neq \nu", r"C:\new\table.txt", r'print("a\n") \\t \u00e9'])
def test_text_in_a_flag_stays_as_typed(answer, demo, text):
    with mock.patch.object(demo, "stream", wraps=demo.stream) as stream:
        answer("-p", text, "--system-prompt", text, "--continue-final-message", text, "--stop", text, "-m", "1")
    [messages], options = stream.call_args
    assert [message["content"] for message in messages] == [text] * 3 and options["stop"] == [text]


def test_json_has_no_raw_control_character(answer):
    reply = "a\x1b[2J\x85\x9b31m\u2028한"
    out = answer("-p", "a", "--no-think", "--json", "--choice", reply).out
    assert json.loads(out)["text"] == reply and out.removesuffix("\n").isprintable() and "한" in out


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32-le"])
@pytest.mark.parametrize(
    "command",
    [
        ["generate", "--prompt-file"],
        ["generate", "-p", "a", "--json-schema"],
        ["score"],
        ["chat", "--load"],
        ["batch", "--output", "out.jsonl"],
    ],
)
def test_wide_encodings_are_refused_in_every_input(answer, monkeypatch, tmp_path, command, encoding):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wide.txt").write_text('{"prompt": "a"}\n', encoding)
    with pytest.raises(SystemExit, match="wide.txt.* has NUL bytes.*save it as UTF-8"):
        main([*command, "wide.txt"])


def test_an_answer_does_not_wait_for_the_chats_imports():
    imports = run("-X", "importtime", "generate.py", "-p", "a", "-m", 1).stderr
    assert "exaone_mlx.llm" in imports and not re.search(r"\| +(prompt_toolkit|rich)$", imports, re.MULTILINE)
