"""The convert command: mlx-lm's flags, calibration files, time left, and staying awake."""

import json
import os

import pytest
from mlx_lm.convert import configure_parser

from exaone_mlx import InputError, convert
from exaone_mlx.cli.convert import TimeLeft
from exaone_mlx.cli.main import main
from exaone_mlx.converter import corpus
from tools.rigs.servers import wait_for

CHAT = [{"role": "user", "content": "안녕"}, {"role": "assistant", "content": "Hello"}]
RECORDS = [{"text": "one two " * 150}, {"messages": CHAT}]
LINES = [json.dumps(record) for record in RECORDS]


def test_every_flag_of_mlx_lms_is_known(capsys):
    with pytest.raises(SystemExit):
        main(["convert", "--help"])
    ours = capsys.readouterr().out.replace(",", " ").split()
    assert not [flag for action in configure_parser()._actions for flag in action.option_strings if flag not in ours]
    main(["convert", "--dry-run", "-q", "--q-mode", "affine", "--trust-remote-code"])
    assert "bits per weight" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags, instead",
    [(["--q-mode", "mxfp4"], "--bpw 4.25"), (["--quant-predicate", "mixed_3_6"], "--bpw"), (["-d"], "--no-quantize")],
)
def test_a_flag_that_cannot_work_says_what_to_use(flags, instead):
    with pytest.raises(SystemExit, match=instead):
        main(["convert", "--dry-run", *flags])


@pytest.fixture
def documents(demo, tmp_path):
    def read(name, data):
        (tmp_path / name).write_bytes(data)
        return corpus.calibration(demo.prompter.template, corpus.read_own_text(tmp_path / name))

    return read


@pytest.mark.parametrize(
    "name, data",
    [
        ("a.jsonl", "\r\n\r\n".join(["", *LINES, ""]).encode("utf-8-sig")),
        ("a.json", json.dumps(RECORDS, indent=2).encode()),
        ("a.jsonl", "\n".join([LINES[0], json.dumps({"prompt": "안녕", "completion": "Hello"})]).encode()),
    ],
)
def test_calibration_files_as_people_save_them(documents, name, data):
    assert documents(name, data) == documents("plain.jsonl", "\n".join(LINES).encode())


def test_own_text_adds_to_the_bundled_text_up_to_the_limit(demo, documents, monkeypatch, caplog):
    bundled = corpus.bundled(demo.prompter.template, held_out=False)
    assert documents("small.txt", b"A few words.") == [*bundled, demo.tokenizer.encode("A few words.")]
    limit = sum(map(len, bundled)) + 50
    monkeypatch.setattr(corpus, "MAX_TOKENS", limit)
    assert sum(map(len, documents("large.txt", b"one two " * 150))) == limit
    assert "Only the first 50 tokens" in caplog.text


@pytest.mark.parametrize(
    "text, message",
    [
        (None, "cannot read"),
        ("\n", "has no text"),
        (f"{LINES[0]}\n{{oops", "line 2"),
        ('[{"text": "a"}, {"txet": "b"}]', "item 2"),
        ('{"messages": 3}', "messages"),
    ],
)
def test_a_dry_run_refuses_a_bad_calibration_file(tmp_path, text, message):
    if text:
        (tmp_path / "a.jsonl").write_text(text)
    with pytest.raises(InputError, match=message):
        convert(dry_run=True, calibration_data=tmp_path / "a.jsonl")


def test_time_left_goes_by_the_layers_that_this_run_made():
    def estimates(*events):
        time_left = TimeLeft()
        return [time_left.update(done, 10, now) for done, now in events]

    # A quick embedding, a slow dense layer, and layers of 100 s with an outage in the third.
    fresh = estimates((0, 0), (1, 1), (2, 500), (3, 600), (4, 700), (5, 2600))
    assert fresh == [None, None, None, 700, 600, 500]
    resumed = estimates((6, 0), (6, 50), (6, 90), (7, 190))
    assert resumed == [None, None, None, 300]


def test_the_mac_is_kept_awake_while_it_converts(tiny_folder, tmp_path, monkeypatch):
    record, caffeinate = tmp_path / "record", tmp_path / "caffeinate"
    caffeinate.write_text(f'#!/bin/sh\necho $$ "$@" > "{record}"\nexec sleep 100\n')
    caffeinate.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    while_converting = []

    def progress(done, total):
        if done == total - 1:
            while_converting.extend(wait_for(lambda: record.exists() and record.read_text().split()))
            os.kill(int(while_converting[0]), 0)  # raises unless it is running

    convert(tiny_folder, tmp_path / "out", calibration=False, progress=progress)
    pid, *arguments = while_converting
    assert arguments == ["-i", "-s", "-w", str(os.getpid())]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)
