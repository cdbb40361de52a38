"""Makes a conversion fit to share: its name, licence, model card and other small files, and its upload to the Hub."""

import fnmatch
import glob
import logging
import shlex
from collections.abc import Collection
from dataclasses import asdict
from os.path import expanduser
from pathlib import Path

import mlx.core as mx

from ..checkpoint.files import DEMO, INDEX, Files, Folder, RemoteFiles, TransferError
from ..checkpoint.writer import (
    MODEL_FILE,
    MODEL_FILE_SOURCE,
    TOKENIZER_CONFIG,
    output_config,
    with_plain_tokenizer,
    write_file,
)
from ..config import Json
from ..errors import InputError, require
from ..model.linear import Format
from ..support.process import kept_awake
from .recipe import Recipe, Summary
from .report import QualityReport

log = logging.getLogger(__name__)
K_EXAONE, APACHE = "k-exaone", "apache-2.0"
NAME_PREFIX = "K-EXAONE"  # the K-EXAONE licence requires the name of a derivative to start with it
COMMERCIAL_USE = (
    "Under its section 2.2, giving third parties this model for commercial purposes, as by serving it, "
    "needs a separate agreement with LG."
)
TITLE_BYTES = 200  # at the start of a licence file
FREE_PRIVATE_GB = 100  # of all private repositories together
COMMIT = "Convert with exaone-mlx"

COPIED = ("tokenizer", "special_tokens_map", "added_tokens", "vocab.", "merges.", "chat_template", "generation_config")
REPORT_FILE = "quality.json"
CARD_FILE = "README.md"
WRITTEN = ("config.json", INDEX, MODEL_FILE, REPORT_FILE, CARD_FILE)
Copies = dict[str, bytes | Json]


def licence_files(source: Files) -> list[str]:
    return sorted(file for file in source.sizes if file.upper().startswith(("LICENSE", "LICENCE", "NOTICE")))


def _licence(source: Files) -> str | None:
    """A NOTICE may name the model under any licence, and one licence may quote another, so titles come first."""
    texts = [source.read_bytes(file) for file in licence_files(source) if not file.upper().startswith("NOTICE")]
    titles = [text.strip()[:TITLE_BYTES] for text in texts]
    if any(b"K-EXAONE AI Model License" in title for title in titles):
        return K_EXAONE
    if any(b"Apache License" in title for title in titles):
        return APACHE
    return K_EXAONE if any(b"K-EXAONE" in text for text in texts) else None


def allows_name(source: Files, name: str) -> bool:
    return name.startswith(NAME_PREFIX) or _licence(source) != K_EXAONE


def name_stem(source: Files) -> str:
    """What the names of all conversions of `source` have in them."""
    name = "K-EXAONE-demo" if source.name == str(DEMO) else Path(source.title).name
    return f"{name}-MLX-"


def model_name(source: Files, summary: Summary) -> str:
    name = f"{name_stem(source)}{summary.bits_per_weight:.1f}bit"
    return name if allows_name(source, name) else f"{NAME_PREFIX}-{name}"


def model_card(source: Files, summary: Summary, report: QualityReport | None, custom_code: bool) -> str:
    origin = "A K-EXAONE checkpoint"
    if isinstance(source, RemoteFiles):
        origin = f"{source.name} (revision `{source.revision}`)"
    quality = "Not measured: the conversion ran no text through the model."
    if report:
        quality = _fenced("```", report.lines())
    condition = ", with exaone-mlx installed and `--trust-remote-code`" if custom_code else ""
    sections = [
        _fenced("---", _metadata(source)),
        f"# {model_name(source, summary)}",
        f"{origin}, converted for MLX by exaone-mlx, which modified the weights.",
        _fenced("```", ["exaone-mlx generate --model THIS_FOLDER_OR_REPOSITORY"]),
        f"mlx-lm loads it too{condition}.",
        "## Recipe",
        _fenced("```", summary.lines()),
        "## Quality",
        quality,
        "## Licence",
        _terms(source),
    ]
    return "\n\n".join(sections) + "\n"


def _metadata(source: Files) -> list[str]:
    lines = ["library_name: mlx", "pipeline_tag: text-generation", "tags: [mlx, exaone_moe]"]
    if isinstance(source, RemoteFiles):
        lines.append(f"base_model: {source.name}")
    name = _licence(source)
    if name == K_EXAONE:
        lines += ["license: other", f"license_name: {name}", f"license_link: {licence_files(source)[0]}"]
    elif name:
        lines.append(f"license: {name}")
    return lines


def _terms(source: Files) -> str:
    links = ", ".join(f"[{file}]({file})" for file in licence_files(source))
    if not links:
        return "That of the original. The copy that was converted had no licence file."
    if _licence(source) == K_EXAONE:
        return f"That of the original: {links}. {COMMERCIAL_USE}"
    return f"That of the original: {links}."


def _fenced(fence: str, lines: list[str]) -> str:
    return "\n".join([fence, *lines, fence])


def copied_files(files: Files) -> list[str]:
    return [file for file in files.sizes if file.startswith(COPIED)] + licence_files(files)


def read_copies(files: Files) -> Copies:
    names = copied_files(files)
    copies: Copies = dict(zip(names, files.read_each(files.read_bytes, names), strict=True))
    if TOKENIZER_CONFIG in copies:
        copies[TOKENIZER_CONFIG] = with_plain_tokenizer(files, TOKENIZER_CONFIG)
    return copies


def write_small_files(
    output: Path, files: Files, copies: Copies, recipe: Recipe, dtype: mx.Dtype, report: QualityReport | None
) -> None:
    """config.json is written last, so that no loader takes a partial folder."""
    for file, content in copies.items():
        write_file(output / file, content)

    formats: dict[str, Format] = {}
    for unit in recipe.units:
        if format := recipe.plan.decided[unit.name]:
            formats |= dict.fromkeys(unit.paths, format)
    config = output_config(with_plain_tokenizer(files, "config.json"), files.config, dtype, formats)
    custom_code = "model_file" in config
    if custom_code:
        write_file(output / MODEL_FILE, MODEL_FILE_SOURCE)
    if report:
        write_file(output / REPORT_FILE, asdict(report))
    write_file(output / CARD_FILE, model_card(files, recipe.summary(), report, custom_code))
    write_file(output / "config.json", config)


def upload(mlx_path: str | Path, upload_repo: str, *, public: bool = False, dry_run: bool = False) -> list[str]:
    """Upload a conversion, and return the names of its files. Anything else in its folder stays here."""
    folder = Folder(Path(expanduser(mlx_path)))
    _ = folder.config, folder.entries  # refuses what is not a whole checkpoint
    check_name(folder, upload_repo, public)
    warn_of_storage(sum(folder.sizes[shard] for shard in folder.shards), public)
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
        not public or allows_name(source, name),
        f"the model's licence requires a shared conversion's name to start with {NAME_PREFIX}, "
        f"as in {repo.removesuffix(name)}{NAME_PREFIX}-{name}",
    )


def warn_of_storage(size: int, public: bool) -> None:
    """Only a warning, since a paid account has more, and a failed upload leaves the conversion whole."""
    if not public and size > FREE_PRIVATE_GB * 1e9:
        log.warning(
            "This model is %.0f GB, and a free Hugging Face account holds %d GB of private files, so its upload "
            "would fail. Unless yours is a paid account, give --public.",
            size / 1e9,
            FREE_PRIVATE_GB,
        )


def create_repository(repo: str, shards: Collection[str], public: bool) -> str:
    """Create the repository, or check that the existing one will do. Returns its id, with the owner."""
    from huggingface_hub import HfApi, get_token

    from ..checkpoint.hub.retries import LOOKUP_PATIENCE, Retries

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
    """Upload the model's files to a repository that `create_repository` gave."""
    from huggingface_hub import HfApi

    from ..checkpoint.hub.retries import Retries

    command = ["exaone-mlx", "convert", "--mlx-path", folder.name, "--upload-repo", repo]
    if public:
        command.append("--public")
    remedy = f"The conversion is safe; upload it with `{shlex.join(command)}`"
    patterns = [glob.escape(file) for file in _model_files(folder)]

    def attempt() -> None:
        HfApi().upload_folder(repo_id=repo, folder_path=folder.path, allow_patterns=patterns, commit_message=COMMIT)

    try:
        with kept_awake():
            Retries(f"upload to {repo}").transfer(attempt)
    except TransferError as error:
        raise TransferError(f"{error}. {remedy}") from None
    except KeyboardInterrupt:
        log.warning("Stopped. %s", remedy)
        raise


def _model_files(folder: Folder) -> list[str]:
    written = [file for file in WRITTEN if file in folder.sizes]
    return sorted([*folder.shards, *written, *copied_files(folder)])
