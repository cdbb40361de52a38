"""A conversion's name and model card."""

from pathlib import Path

from ..checkpoint.files import DEMO, Files
from .report import Report
from .summary import Summary

LICENSED_PREFIX = "K-EXAONE"


def licence_files(source: Files) -> list[str]:
    return sorted(file for file in source.sizes if file.upper().startswith(("LICENSE", "LICENCE", "NOTICE")))


def needs_prefix(source: Files) -> bool:
    """The K-EXAONE licence requires the name of a derivative to start with the model's."""
    return any(LICENSED_PREFIX.encode() in source.read_bytes(file) for file in licence_files(source))


def name_stem(source: Files) -> str:
    """What the names of all conversions of `source` start with."""
    stem = "K-EXAONE-demo" if source.name == str(DEMO) else Path(source.name).resolve().name
    if needs_prefix(source) and not stem.startswith(LICENSED_PREFIX):
        stem = f"{LICENSED_PREFIX}-{stem}"
    return f"{stem}-MLX-"


def model_name(source: Files, summary: Summary) -> str:
    return f"{name_stem(source)}{summary.bits_per_weight:.1f}bit"


def model_card(source: Files, summary: Summary, report: Report | None, hub_id: str | None, custom_code: bool) -> str:
    header = ["library_name: mlx", "pipeline_tag: text-generation", "tags: [mlx, exaone_moe]"]
    if hub_id:
        header.append(f"base_model: {hub_id}")
    if needs_prefix(source):
        header += ["license: other", "license_name: k-exaone", f"license_link: {licence_files(source)[0]}"]
    licence = ", ".join(f"[{file}]({file})" for file in licence_files(source))
    quality = (
        "\n".join(["```", *report.lines(), "```"])
        if report
        else "Not measured: the conversion ran no text through the model."
    )
    sections = [
        "\n".join(["---", *header, "---"]),
        f"# {model_name(source, summary)}",
        f"{hub_id or 'A K-EXAONE checkpoint'}, converted for MLX by exaone-mlx, which modified the weights.",
        "```\nexaone-mlx generate --model THIS_FOLDER\n```",
        "mlx-lm loads it too" + (", with exaone-mlx installed and `--trust-remote-code`." if custom_code else "."),
        "## Recipe",
        "\n".join(["```", *summary.lines(), "```"]),
        "## Quality",
        quality,
        "## Licence",
        f"That of the original: {licence}." if licence else "That of the original, which came with no licence file.",
    ]
    return "\n\n".join(sections) + "\n"
