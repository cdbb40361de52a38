"""A conversion's name and model card."""

from pathlib import Path

from ..checkpoint.files import DEMO, Files, RemoteFiles
from . import licence
from .report import Report
from .summary import Summary


def name_stem(source: Files) -> str:
    """What the names of all conversions of `source` have in them."""
    name = "K-EXAONE-demo" if source.name == str(DEMO) else Path(source.name).resolve().name
    return f"{name}-MLX-"


def model_name(source: Files, summary: Summary) -> str:
    name = f"{name_stem(source)}{summary.bits_per_weight:.1f}bit"
    return name if licence.allows_name(source, name) else f"{licence.NAME_PREFIX}-{name}"


def model_card(source: Files, summary: Summary, report: Report | None, custom_code: bool) -> str:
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
    name = licence.identify(source)
    if name == licence.K_EXAONE:
        lines += ["license: other", f"license_name: {name}", f"license_link: {licence.files_of(source)[0]}"]
    elif name:
        lines.append(f"license: {name}")
    return lines


def _terms(source: Files) -> str:
    links = ", ".join(f"[{file}]({file})" for file in licence.files_of(source))
    if not links:
        return "That of the original. The copy that was converted had no licence file."
    if licence.identify(source) == licence.K_EXAONE:
        return f"That of the original: {links}. {licence.COMMERCIAL_USE}"
    return f"That of the original: {links}."


def _fenced(fence: str, lines: list[str]) -> str:
    return "\n".join([fence, *lines, fence])
