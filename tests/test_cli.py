import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import unicodedata
from contextlib import closing

import pytest

from exaone_mlx.checkpoint.files import DEMO
from tests.processes import ROOT, run, wait_for
from tests.test_chat import ANSWER, QUESTION, ROLL, SCHEMA

DICE = {
    "type": "function",
    "function": {
        "name": "roll_dice",
        "parameters": {"type": "object", "properties": {"max_num": {"type": "integer"}}, "required": ["max_num"]},
    },
}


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
# Prints the prompt that reaches the model, and is quicker to give up on a silent pipe.
SHOW_PROMPT = """
import os, select, sys
from exaone_mlx import LLM
from exaone_mlx.cli import generate, main

generate.PIPE_WAIT_SECONDS = 0.2
stream = LLM.stream
def shown(llm, prompt, **options):
    print(repr(prompt if isinstance(prompt, str) else prompt[-1]["content"]), flush=True)
    if "AWAIT_LATE_TEXT" in os.environ:
        select.select([sys.stdin], [], [], 60)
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


@pytest.mark.parametrize(
    ("environment", "arguments", "written", "status", "said"),
    [
        ({}, ["-p", "a"], "", 0, "Nothing came"),
        ({"AWAIT_LATE_TEXT": "1"}, ["-p", "a"], DOCUMENT, 1, "was not part of the prompt"),
        ({"MLX_RANK": "0"}, ["-p", "-"], "", 1, "mlx.launch never ends"),
    ],
)
def test_a_pipe_that_stays_open_neither_hangs_nor_loses_text_in_silence(environment, arguments, written, status, said):
    command = [sys.executable, "-c", SHOW_PROMPT, *arguments]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, text=True, **pipes) as process:
        notice = process.stderr.readline()
        if written:
            print(written, file=process.stdin, flush=True)
        assert process.wait(60) == status and said in notice + process.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["generate", "-p", "a", "--model", "/no/such"], "/no/such"),
        (["generate", "-p", "a", "--top-p", "7"], "top_p"),
        (["generate", "-p", "a", "--tools", "{oops"], "not valid JSON"),
        (["generate"], "prompt is empty"),
        (["generate", "-p", "a", "--prompt-file", os.devnull], f"{os.devnull} is empty"),
        (["convert", "--q-bits", "7"], "--q-bits"),
        (["serve", "--host", "0.0.0.0"], "--api-key"),
        (["serve", "--draft-model", "x"], "--draft-model"),
        (["bench", "--only", "nothing"], "--only"),
    ],
)
def test_errors_are_one_line(arguments, named):
    done = run("-m", "exaone_mlx", *arguments)
    assert done.returncode == 1 and done.stderr.splitlines()[-1].startswith("error: ") and named in done.stderr


class Terminal:
    """The chat on a pseudo-terminal."""

    # The chat asks for this mode whenever it waits for a line. A terminal then marks the two ends of a paste.
    BRACKETED_PASTE = "\x1b[?2004h"
    LINE_TAKEN = "\x1b[?2004l"

    def __init__(self, *arguments):
        self.ours, self.theirs = pty.openpty()
        self.process = subprocess.Popen(
            [sys.executable, "generate.py", "--temp", "0", *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.theirs),
            cwd=ROOT,
            env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"},
        )
        self._shown = bytearray()
        self._lines_entered = 0

    @property
    def screen(self):
        while select.select([self.ours], [], [], 0)[0]:
            self._shown.extend(os.read(self.ours, 4096))
        return self._shown.decode(errors="replace")

    def enter(self, keys):
        """Returns how much was on the screen before."""
        wait_for(lambda: self.screen.count(self.BRACKETED_PASTE) > self._lines_entered)
        self._lines_entered += 1
        start = len(self.screen)
        os.write(self.ours, keys.encode())
        return start

    def leave(self, keys):
        self.enter(keys)
        wait_for(lambda: self.screen and self.process.poll() is not None)
        assert self.process.returncode == 0 and "Traceback" not in self.screen

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.ours)
        os.close(self.theirs)


def test_the_terminal_chat_survives_ctrl_c(tiny_folder):
    with closing(Terminal("--model", tiny_folder, "--no-think")) as terminal:
        for _ in range(2):
            start = terminal.enter("hello\r")
            wait_for(lambda start=start: len(terminal.screen[start:].partition(Terminal.LINE_TAKEN)[2]) > 60)
            terminal.process.send_signal(signal.SIGINT)
        terminal.enter("never mind\x03")
        terminal.leave("\x04")
        assert terminal.screen.count("peak memory") == 2 and terminal.screen.count("(0 cached)") == 1


def test_a_paste_is_one_message_and_commands_are_not_sent(demo):
    messages = ["/one\ntwo\n\n넷\nfive", "/usr/bin is what?", " /tmp"]
    with closing(Terminal("-m", 2)) as terminal:
        for command in ("/help", "/hlep me"):
            terminal.enter(f"{command}\r")
        for message in messages:
            terminal.enter("\x1b[200~" + message.replace("\n", "\r") + "\x1b[201~\r")
            terminal.enter("/clear\r")
        terminal.leave("/exit\r")
        screen = terminal.screen
    expected = [len(demo.prepare([{"role": "user", "content": text}]).request.prompt) for text in messages]
    assert [int(count) for count in re.findall(r"prompt (\d+) tokens", screen)] == expected
    assert screen.count("start over") == 2 and "Unknown command: /hlep" in screen


def test_commands_work_where_a_tools_result_is_asked_for():
    with closing(Terminal("--tools", json.dumps([DICE]))) as terminal:
        for line in (ROLL, "/help", "7", "12"):
            terminal.enter(f"{line}\r")
        terminal.leave("\x04")
        assert "The sum is 19." in re.sub(r"\x1b\[\d+m", "", terminal.screen)


def test_bench_runs_both_engines():
    only = ["quantized, auto at 0.8", "depth 1, acceptance 0.8", "counts"]
    arguments = ["--layers", 2, "--repeats", 1, "--max-tokens", 24, "--json", "--only", *only]
    report = json.loads(run("-m", "exaone_mlx", "bench", *arguments).stdout)
    assert [row["name"] for row in report["measured"]] == only[:2]
    assert all(row["baseline"]["engine"] == "mlx-lm" and row["speedup"] > 0 for row in report["measured"])
    assert report["measured"][1]["acceptance_by_position"][0] > 0.4

    theirs, stock, fused, *_ = report["counted"].values()
    assert 500 < stock["operations"] < 0.75 * theirs["operations"]
    assert 48 * 10 < fused["kernels"] <= 800 < stock["kernels"]
    # Without kernels or wide buffers, a step's 17.65 GB at 726 GB/s, and about 7.5 ms more.
    assert 1000 / report["projected"][-1]["tokens_per_second"]["plain"] == pytest.approx(31.8, abs=0.2)


def test_bench_on_a_model_with_real_prompts():
    only = ["auto, Korean", "start to end", "MTP window"]
    arguments = ["--model", DEMO, "--mtp-variants", "--repeats", 1, "--max-tokens", 12, "--only", *only]
    rows = [line.split("|")[1:-1] for line in run("-m", "exaone_mlx", "bench", *arguments).stdout.splitlines()]
    command, korean, variant = ([cell.strip() for cell in row] for row in rows[4:])
    assert command[0] == "command, start to end" and command[3].endswith("x mlx-lm")
    assert korean[0] == "auto, Korean" and korean[3].endswith("x mlx-lm")
    assert variant[0] == "depth 3, MTP window 128, RoPE" and len(variant[5].split()) == 3
