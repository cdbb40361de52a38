"""Rewrites `threadgroup` and `__shared__`, which the headers turn into one marker.

No macro can do it, because the same word both qualifies pointers and declares storage.
"""

import re

MARKER = "EMULATOR_SHARED"

_DECLARATOR = r"(\w+)\s*((?:\[[^\[\];]+\]\s*)*)"  # a name, and its extents if it is an array
_TYPE = r"[\w:\s]+?(?:<[^;(){}]*>)?"
_DECLARATION = re.compile(rf"\b{MARKER}\s+(?P<type>{_TYPE})\s+(?P<declarators>{_DECLARATOR}(?:,\s*{_DECLARATOR})*);")
_ATTRIBUTE = re.compile(rf"\[\[{MARKER}\(\d+\)\]\]")  # MLX's headers have [[threadgroup(0)]]


def declares_storage(text: str) -> bool:
    return _DECLARATION.search(text) is not None


def rewrite(text: str, declaration: str, qualifier: str) -> str:
    """Writes each variable as `declaration`, a format of {type}, {name} and {extents}; other uses as `qualifier`."""

    def declare(match: re.Match[str]) -> str:
        variables = re.findall(_DECLARATOR, match["declarators"])
        return " ".join(declaration.format(type=match["type"], name=name, extents=size) for name, size in variables)

    text = _ATTRIBUTE.sub("", text)
    return _DECLARATION.sub(declare, text).replace(MARKER, qualifier)
