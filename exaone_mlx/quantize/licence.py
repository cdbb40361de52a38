"""Which licence a checkpoint is under, and what that asks of a conversion."""

from ..checkpoint.files import Files

K_EXAONE, APACHE = "k-exaone", "apache-2.0"
NAME_PREFIX = "K-EXAONE"  # the K-EXAONE licence requires the name of a derivative to start with it
COMMERCIAL_USE = (
    "Under its section 2.2, giving third parties this model for commercial purposes, as by serving it, "
    "needs a separate agreement with LG."
)
TITLE_BYTES = 200


def files_of(source: Files) -> list[str]:
    return sorted(file for file in source.sizes if file.upper().startswith(("LICENSE", "LICENCE", "NOTICE")))


def identify(source: Files) -> str | None:
    """A NOTICE may name the model under any licence, and one licence may quote another, so titles come first."""
    texts = [source.read_bytes(file) for file in files_of(source) if not file.upper().startswith("NOTICE")]
    titles = [text.strip()[:TITLE_BYTES] for text in texts]
    if any(b"K-EXAONE AI Model License" in title for title in titles):
        return K_EXAONE
    if any(b"Apache License" in title for title in titles):
        return APACHE
    return K_EXAONE if any(b"K-EXAONE" in text for text in texts) else None


def allows_name(source: Files, name: str) -> bool:
    return name.startswith(NAME_PREFIX) or identify(source) != K_EXAONE
