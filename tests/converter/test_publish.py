"""A conversion's card and licence, and its upload to a mock Hub."""

import shlex
import shutil

import pytest
from huggingface_hub import ModelCard

from exaone_mlx import CheckpointError, InputError, convert, upload
from exaone_mlx.cli.main import main
from exaone_mlx.converter import publish
from tests.support.conversions import contents
from tests.support.hub_mock import hub_here
from tools.rigs.mock_hub import Uploaded

TARGET = "mock/K-EXAONE-mine"


@pytest.fixture
def source(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "source")
    (folder / "LICENSE").write_text("K-EXAONE AI Model License Agreement\n\nA stand-in, unlike the Apache License.")
    return folder


@pytest.fixture
def hub(source, tmp_path):
    with hub_here(source, tmp_path / "home") as mock:
        yield mock


def test_the_card_under_the_k_exaone_licence(source, tmp_path, caplog):
    card = ModelCard.load(convert(source, tmp_path / "out", calibration=False).path / "README.md")
    assert (card.data.license, card.data.license_name) == ("other", "k-exaone")
    assert "commercial" in card.text and "agreement with LG" in card.text
    assert "its licence requires a name like K-EXAONE-source-MLX-" in caplog.text


def test_the_card_under_apache_with_a_notice_that_names_the_model(source, tmp_path, caplog):
    (source / "LICENSE").write_text("\n" + " " * 33 + "Apache License\nVersion 2.0\n\nCopyright K-EXAONE's makers")
    (source / "NOTICE").write_text("K-EXAONE 2.0")
    out = convert(source, tmp_path / "out", calibration=False).path
    card = ModelCard.load(out / "README.md")
    assert card.data.license == "apache-2.0" and "commercial" not in card.text
    assert (out / "NOTICE").exists() and "licence requires" not in caplog.text


@pytest.mark.parametrize("flags, private", [([], True), (["--public"], False)])
def test_an_upload_is_private_unless_asked_otherwise(hub, source, tmp_path, flags, private):
    out = tmp_path / "out"
    main(
        ["convert", "--model", str(source), "--mlx-path", str(out), "--no-calibration", "--upload-repo", TARGET, *flags]
    )
    assert hub.uploads == {TARGET: Uploaded(private, contents(out))}
    assert {"LICENSE", "README.md", "config.json"} <= hub.uploads[TARGET].files.keys()


@pytest.mark.parametrize("public, limit, is_said", [(False, 1e-4, True), (True, 1e-4, False), (False, 1, False)])
def test_a_free_accounts_limit_is_said_before_any_work(
    hub, source, tmp_path, monkeypatch, caplog, public, limit, is_said
):
    monkeypatch.setattr(publish, "FREE_PRIVATE_GB", limit)
    logged, options = [], {"upload_repo": TARGET, "public": public}
    convert(source, tmp_path / "out", calibration=False, progress=lambda *_: logged.append(caplog.text), **options)
    caplog.clear()
    upload(tmp_path / "out", dry_run=True, **options)
    assert ("free Hugging Face account" in logged[0]) == ("free Hugging Face account" in caplog.text) == is_said


def test_a_failed_upload_gives_the_command_that_finishes_it(hub, source, tmp_path):
    out = tmp_path / "my model"
    hub.refuses_commits = True
    with pytest.raises(CheckpointError, match="Storage limit reached") as failure:
        convert(source, out, calibration=False, upload_repo=TARGET)
    model = contents(out)
    (out / "my-notes.txt").write_text("not for sharing")
    hub.refuses_commits = False
    _, *arguments = shlex.split(str(failure.value).split("`")[1])
    main(arguments)
    assert hub.uploads == {TARGET: Uploaded(True, model)}


@pytest.mark.parametrize(
    "options, existing, message",
    [
        ({}, Uploaded(private=False), "exists and is public"),
        ({}, Uploaded(True, {"model.safetensors": b""}), "another model's weights"),
        ({"upload_repo": "mock/mine", "public": True}, None, "as in mock/K-EXAONE-mine"),
        ({"upload_repo": "a/b/c"}, None, "owner/name"),
        ({"upload_repo": None, "public": True}, None, "needs --upload-repo"),
    ],
)
def test_an_upload_that_would_go_wrong_is_refused_before_any_work(hub, source, tmp_path, options, existing, message):
    hub.uploads = {TARGET: existing} if existing else {}
    with pytest.raises(InputError, match=message):
        convert(source, tmp_path / "out", calibration=False, **{"upload_repo": TARGET} | options)
    assert not (tmp_path / "out").exists()


def test_nothing_is_created_without_a_token_a_conversion_or_a_real_run(hub, source, tmp_path, monkeypatch):
    convert(source, upload_repo=TARGET, dry_run=True)
    with pytest.raises(SystemExit, match="mistyped is not a folder"):
        main(["convert", "--mlx-path", str(tmp_path / "mistyped"), "--upload-repo", TARGET])
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(InputError, match="hf auth login"):
        convert(source, tmp_path / "out", calibration=False, upload_repo=TARGET)
    assert not hub.uploads and not (tmp_path / "out").exists()
