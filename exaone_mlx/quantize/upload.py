"""Puts a finished conversion on Hugging Face."""

import fnmatch
import glob
import logging
import shlex
from collections.abc import Collection
from os.path import expanduser
from pathlib import Path

from ..awake import kept_awake
from ..checkpoint.files import Files, Folder, TransferError
from ..errors import InputError, require
from . import descriptions, licence

log = logging.getLogger(__name__)
MESSAGE = "Convert with exaone-mlx"


def upload(mlx_path: str | Path, upload_repo: str, *, public: bool = False, dry_run: bool = False) -> list[str]:
    """Upload a conversion, and return the names of its files. Anything else in its folder stays here."""
    folder = Folder(Path(expanduser(mlx_path)))
    _ = folder.config, folder.entries  # refuses what is not a whole checkpoint
    check_name(folder, upload_repo, public)
    if not dry_run:
        send(folder, create_repository(upload_repo, folder.shards, public), public)
    return _model_files(folder)


def check_name(source: Files, repo: str, public: bool) -> None:
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(repo)
    except HFValidationError:
        raise InputError(f"--upload-repo takes a Hugging Face id like owner/name, not {repo!r}") from None
    name = repo.rpartition("/")[2]
    require(
        not public or licence.allows_name(source, name),
        f"the model's licence requires a shared conversion's name to start with {licence.NAME_PREFIX}, "
        f"as in {repo.removesuffix(name)}{licence.NAME_PREFIX}-{name}",
    )


def create_repository(repo: str, shards: Collection[str], public: bool) -> str:
    """Or check that the one that exists will do. Returns its id, with the owner."""
    from huggingface_hub import HfApi, get_token

    from ..checkpoint.retries import LOOKUP_PATIENCE, Retries

    require(get_token(), "--upload-repo needs a token that may write; run `hf auth login`")
    api, retries = HfApi(), Retries(f"create {repo}", patience=LOOKUP_PATIENCE)
    repo = retries.call(lambda: api.create_repo(repo, private=not public, exist_ok=True)).repo_id
    info = retries.call(lambda: api.model_info(repo))
    require(public or info.private, f"{repo} exists and is public; give --public, or name another repository")
    if public and info.private:
        log.warning("%s exists and is private. It stays so, until you change that in its settings.", repo)

    # mlx-lm loads every such file, so another model's would be mixed with this one's.
    there = fnmatch.filter([file.rfilename for file in info.siblings or []], "model*.safetensors")
    others = ", ".join(sorted(set(there) - set(shards))[:3])
    require(not others, f"{repo} holds another model's weights ({others}); name another repository")
    return str(repo)


def send(folder: Folder, repo: str, public: bool) -> None:
    """To a repository that `create_repository` gave."""
    from huggingface_hub import HfApi

    from ..checkpoint.retries import Retries

    command = ["exaone-mlx", "convert", "--mlx-path", folder.name, "--upload-repo", repo]
    if public:
        command.append("--public")
    remedy = f"The conversion is safe; upload it with `{shlex.join(command)}`"
    patterns = [glob.escape(file) for file in _model_files(folder)]

    def attempt() -> None:
        HfApi().upload_folder(repo_id=repo, folder_path=folder.path, allow_patterns=patterns, commit_message=MESSAGE)

    try:
        with kept_awake():
            Retries(f"upload to {repo}").transfer(attempt)
    except TransferError as error:
        raise TransferError(f"{error}. {remedy}") from None
    except KeyboardInterrupt:
        log.warning("Stopped. %s", remedy)
        raise


def _model_files(folder: Folder) -> list[str]:
    written = [file for file in descriptions.WRITTEN if file in folder.sizes]
    return sorted([*folder.shards, *written, *descriptions.copied_files(folder)])
