import json
import os
import re
import signal
import stat
import sys
import unicodedata
from contextlib import ExitStack, closing, nullcontext

import pytest

from exaone_mlx import InputError
from exaone_mlx.cli import flags
from exaone_mlx.cli.chat import kept, saved
from exaone_mlx.cli.chat.saved import Transcript
from exaone_mlx.cli.main import main
from tests.support.processes import Terminal, run
from tests.support.questions import ANSWER, QUESTION
from tools.rigs.servers import serving, wait_for

CHAT = ("-m", "exaone_mlx", "chat", "--temp", 0)
# As version 1 of the format has it. Never change this: users have such files.
SAVED = """{"format": "exaone-mlx chat", "version": 1, "model": "demo", "thinking": false, "messages": [
 {"role": "system", "content": "Be brief."}, {"role": "user", "content": "안녕"},
 {"role": "assistant", "content": "Hello", "reasoning_content": "Hm."}]}"""


def contents(file):
    return [message["content"] for message in json.loads(file.read_text())["messages"]]


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_typing_pasting_and_history(tmp_path):
    file, history = tmp_path / "chat.json", tmp_path / "exaone-mlx/history"
    with closing(Terminal(tmp_path, "generate.py", "-m", 1)) as terminal:
        for unknown in ("/처음", "/hlep me", "/help?", "/sytem two\nlines"):
            assert "Unknown command" in terminal.say(unknown)
        assert "/attach FILE" in terminal.say("/help")
        terminal.enter("never mind\x03")
        for keys in ("\x1b[200~one\rtwo\r\r넷\rfive\x1b[201~", "a\nb\x1b\rc", "/usr/bin is what?", " /tmp"):
            terminal.say(keys)
        terminal.say(f"/save {file}")
        terminal.leave("/exit\r")
    assert contents(file)[::2] == ["one\ntwo\n\n넷\nfive", "a\nb\nc", "/usr/bin is what?", " /tmp"]
    assert all(map(is_private, (file, history, history.parent))) and "+넷" in history.read_text()

    with closing(Terminal(tmp_path, *CHAT)) as terminal:
        start = terminal.enter("")
        wait_for(lambda: terminal.press("\x1b[A") or "처음" in terminal.screen[start:])  # Up, to the oldest line


def test_the_commands(tmp_path):
    file, notes = tmp_path / "chat.json", tmp_path / "my notes.txt"
    notes.write_bytes("\nThe code word is walrus.\r\n끝\r\n".encode("utf-8-sig"))
    (tmp_path / "long.txt").write_text("word 1 " * 200_000)
    with closing(Terminal(tmp_path, *CHAT, "--no-history", "-m", 40)) as terminal:
        assert re.search(f"compare the decimals.*{ANSWER}", terminal.say(QUESTION), re.DOTALL)
        assert "Thinking is off" in terminal.say("/think")
        again = terminal.say("/retry")
        assert ANSWER in again and "compare the decimals" not in again
        terminal.say("/system Be brief.")
        folder = tmp_path / unicodedata.normalize("NFD", "문서")
        folder.mkdir()
        for name in ("회의록 1.txt", "회의록 2.txt"):
            (folder / unicodedata.normalize("NFD", name)).write_text("Minutes")
        start = terminal.enter(f"/attach {tmp_path}/문서/회의\t")
        wait_for(lambda: "록" in terminal.screen[start:])
        terminal.press("2.txt\r")
        wait_for(lambda: "2.txt will go with" in terminal.screen[start:])
        terminal.say("/undo")
        assert "does not exist" in terminal.say("/attach nothing.txt")
        assert "the context holds" in terminal.say(f"/attach {tmp_path}/long.txt")
        terminal.say(f"/attach {tmp_path}/my\\ notes.txt")
        for line in ("What is it?", "Dropped", "/undo", "Kept", f"/save {file}"):
            terminal.say(line)
        attached = '<file name="my notes.txt">\nThe code word is walrus.\n끝\n</file>\n\nWhat is it?'
        before = contents(file)
        assert before[:4] == ["Be brief.", QUESTION, ANSWER, attached] and before[5:-1] == ["Kept"]

        terminal.say("/clear")
        assert "is not this chat's file" in terminal.say(f"/save {file}")
        assert "Loaded 6 messages" in terminal.say(f"/load {file}")
        terminal.say("/undo")
        terminal.say("/save")
        assert contents(file) == before[:-2]
        terminal.leave("\x04")
    assert not (tmp_path / "exaone-mlx").exists()


def test_ctrl_c_stops_a_reply_and_keeps_the_chat(tiny_folder, tmp_path):
    with closing(Terminal(tmp_path, *CHAT, "--model", tiny_folder, "--no-think")) as terminal:
        for _ in range(2):
            start = terminal.enter("hello\r")
            wait_for(lambda start=start: len(terminal.screen[start:].partition(Terminal.LINE_TAKEN)[2]) > 100)
            terminal.process.send_signal(signal.SIGINT)
        terminal.say(f"/save {tmp_path}/chat.json")
        terminal.leave("\x04")
        assert terminal.screen.count("Stopped.") == 2 and terminal.screen.count("(0 cached)") == 1
    assert [bool(text) for text in contents(tmp_path / "chat.json")] == [True] * 4


@pytest.mark.parametrize("on_a_server", [False, True])
def test_ctrl_n_gets_the_answer_and_other_keys_wait(tiny_folder, tmp_path, on_a_server):
    with ExitStack() as stack:
        if on_a_server:
            stack.enter_context(serving("--model", tiny_folder))
        command = [*CHAT, "--model", tiny_folder, "--choice", "Finally", "--no-end-loops", "--num-draft-tokens", 0]
        command += ["--max-tokens", 3500]  # left alone, the model reasons for longer
        terminal = stack.enter_context(closing(Terminal(tmp_path, *command)))
        start = terminal.enter("hello\r")
        wait_for(lambda: len(terminal.screen[start:].partition(Terminal.LINE_TAKEN)[2]) > 100)
        terminal.press("/system 한\x0e")
        assert "The system prompt is: 한글" in terminal.say("글")
        assert ("on the server" in terminal.screen) == on_a_server
    (file,) = (tmp_path / "exaone-mlx/chats").iterdir()
    assert contents(file) == ["한글", "hello", "Finally"]


def test_chats_are_kept_and_can_be_continued(tmp_path):
    folder = tmp_path / "exaone-mlx/chats"
    with closing(Terminal(tmp_path, *CHAT, "-m", 2)) as terminal:
        for line in ("Undone", "/undo", "/clear", "첫째", "Private", "/undo", "/clear", "Second"):
            terminal.say(line)
    with closing(Terminal(tmp_path, *CHAT, "-m", 2, "--resume")) as terminal:  # the first was killed
        terminal.say("More")
        assert re.fullmatch(r" 1  [-\d]+ [:\d]+  첫째\n.*", terminal.say("/resume").lstrip("\n"), re.DOTALL)
        assert "there is no chat 2" in terminal.say("/resume 2")
        assert "Loaded 2 messages" in terminal.say("/resume 1")
        terminal.say("Again")
    assert sorted(contents(file)[::2] for file in folder.iterdir()) == [["Second", "More"], ["첫째", "Again"]]
    assert all(map(is_private, (folder, *folder.iterdir())))


def test_kept_chats_are_bounded_and_never_overwrite_each_other(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(kept, "MAX_CHATS", 3)
    monkeypatch.setattr(kept, "MAX_BYTES", 5000)
    folder = tmp_path / "exaone-mlx/chats"

    def keep(chats, text):
        for file in folder.glob("*"):  # a file system's clock may be too coarse to order them
            os.utime(file, (0, file.stat().st_mtime - 1))
        chats.keep(Transcript(turns=[{"role": "user", "content": text}]), "demo")
        return sorted(contents(file)[0] for file in folder.iterdir())

    keep(kept.KeptChats(), "a")
    (folder / "mine.json").write_text(SAVED)
    one, other = kept.KeptChats(), kept.KeptChats()
    assert one.resume(1) == other.resume(1)
    keep(one, "b")
    assert keep(other, "c") == ["Be brief.", "b", "c"]
    keep(kept.KeptChats(), "d")
    assert keep(kept.KeptChats(), "e") == ["Be brief.", "c", "d", "e"]
    assert keep(kept.KeptChats(), "f" * 6000) == ["Be brief.", "f" * 6000]


def test_the_user_plays_the_tools_even_across_a_save(tmp_path):
    parameters = {"type": "object", "properties": {"max_num": {"type": "integer"}}, "required": ["max_num"]}
    tools = json.dumps([{"type": "function", "function": {"name": "roll_dice", "parameters": parameters}}])
    file = tmp_path / "chat.json"
    lines = ["Roll a D20 twice and sum the results.", "/help", "7", f"/save {file}", "/clear", f"/load {file}", "12"]
    done = run(*CHAT, "--tools", tools, input="\r\n".join(lines).encode())
    assert done.stdout.endswith("I rolled 7 and 12. The sum is 19.\n") and "result of roll_dice> " in done.stderr


@pytest.fixture
def piped(demo, monkeypatch, tmp_path):
    """Runs a chat in this process and in `tmp_path`, with the given lines as its standard input."""
    monkeypatch.setattr(flags, "load_model", lambda *_, **__: nullcontext(demo))
    monkeypatch.chdir(tmp_path)

    def piped(*lines):
        (tmp_path / "script").write_text("\n".join(lines))
        with open(tmp_path / "script") as script:
            monkeypatch.setattr(sys, "stdin", script)
            main(["chat", "--temp", "0", "-m", "60"])

    return piped


@pytest.mark.parametrize(
    "line", ["/save no/folder.json", "/save script", "/load none", "/attach none", "/retry", "/hlep", "a\0b\0"]
)
def test_a_piped_chat_fails_if_any_line_did(piped, tmp_path, line):
    with pytest.raises(SystemExit, match="error: 1 of the chat's lines failed"):
        piped("/system Be brief.", line, "/save chat.json", "/exit")
    assert contents(tmp_path / "chat.json") == ["Be brief."]


def test_a_chat_is_saved_as_markdown_beside_its_own_file(piped, tmp_path):
    (tmp_path / "chat.json").write_text(SAVED)
    piped("/load chat.json", "/save chat.md", "/system off", "/save chat.md", "/save")
    markdown = "# A chat with demo\n\n## User\n\n안녕\n\n## Assistant\n\n> Hm.\n\nHello\n"
    assert (tmp_path / "chat.md").read_text() == markdown and is_private(tmp_path / "chat.md")
    assert contents(tmp_path / "chat.json") == ["안녕", "Hello"]
    for line, said in {"/load chat.md": "is Markdown", "/save chat.md": "is not this chat's file"}.items():
        with pytest.raises(SystemExit, match=said):
            piped("/load chat.json", line)


def test_json_under_a_markdown_name_stays_json(piped, tmp_path):
    (tmp_path / "old.md").write_text(SAVED)
    piped("/load old.md", "/system off", "/save")
    assert contents(tmp_path / "old.md") == ["안녕", "Hello"]


def test_a_reply_cannot_drive_the_terminal(tmp_path):
    reply = "\x1b]0;title\x07\x1b[2J\x9b31m [red]x[/red] [/oops] [link=http://a]b[/link] &#27;[5m"
    with closing(Terminal(tmp_path, *CHAT, "--no-think", "--choice", reply)) as terminal:
        assert "]0;title[2J31m [red]x[/red] [/oops] [link=http://a]b[/link] &#27;[5m" in terminal.say("Hello")
        assert not re.search("\x1b]|\x1b\\[2J|\x1b\\[5m|\x07|\x9b", terminal.screen)


def test_a_saved_chat_opens_however_it_was_stored(tmp_path):
    file = tmp_path / "chat.json"
    file.write_text(SAVED.replace("\n", "\r\n"), encoding="utf-8-sig")
    transcript, own = saved.load(file)
    assert (transcript.system, transcript.thinking) == ("Be brief.", False)
    assert [turn["content"] for turn in transcript.turns] == ["안녕", "Hello"]
    assert transcript.turns[1]["reasoning_content"] == "Hm."
    saved.save(transcript, "demo", file, own)
    assert json.loads(file.read_text())["version"] == 1 and saved.load(file)[0] == transcript


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (SAVED.replace('"version": 1', '"version": 2'), "is version 2"),
        (SAVED[:-9], "not valid JSON"),
        (SAVED.replace('"user"', '"me"'), r"messages\[1\] has role 'me'"),
        ('{"a": 1}', "not a saved chat"),
    ],
)
def test_a_bad_saved_chat_is_refused(tmp_path, text, named):
    (tmp_path / "chat.json").write_text(text)
    with pytest.raises(InputError, match=named):
        saved.load(tmp_path / "chat.json")


def test_saving_destroys_no_other_file(tmp_path):
    ours, theirs, link = (tmp_path / name for name in ("ours.json", "theirs.json", "link.json"))
    theirs.write_text('[{"role": "user", "content": "Hi", "rating": 5}]')
    link.symlink_to(theirs)
    transcript, not_owned = saved.load(theirs)
    own = saved.save(transcript, "demo", ours, None)
    ours.write_text(SAVED)  # as another chat that had loaded it would
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for target, owned in ((theirs, not_owned), (link, own), (ours, own), (tmp_path / "no/folder.json", own)):
        with pytest.raises(InputError, match=target.name):
            saved.save(Transcript("Other"), "demo", target, owned)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before
