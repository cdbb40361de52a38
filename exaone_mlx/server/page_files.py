"""The server's page: its files, the headers that confine it, and the route that parses its Markdown."""

import asyncio
import html
import json
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from fastapi import FastAPI, Request, Response
from math_core import LatexError, LatexToMathML
from pydantic import TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool

from ..chat import markdown
from ..config import Json
from .access import Refusal, read_small_body
from .service import Service

FOLDER = Path(__file__).parent / "page"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next line, no string can be parsed as HTML
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or the browser may look up the hosts of a reply's links unasked
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes old modules with new
}

MAX_MARKDOWN_CHARACTERS = 16_000  # the page sends 4,000 at most, with the state of the last parse

LATEX = LatexToMathML()
MAX_COMMANDS_AND_GROUPS = 400  # math-core recurses for each, and has no limit of its own
LATEX_TEXT = re.compile(r"\\(?:text[a-z]*|mathrm|operatorname)\{[^{}]*\}")
# Typesetting would drop what follows a %, a line break outside an environment, and the spaces between plain words.
# A macro could expand without bound.
UNFAITHFUL = re.compile(
    r"(?<!\\)%|^(?!.*\\begin).*\\\\|\s(?:[A-Za-z]{3,}|[가-힣]{2,})\s|\\(?:[egx]?def|let|\w+command|Declare\w+)\b",
    re.DOTALL,
)


@dataclass(frozen=True)
class PageFile:
    content: bytes
    media_type: str

    def response(self) -> Response:
        return Response(self.content, headers=HEADERS, media_type=self.media_type)


def load() -> dict[str, PageFile]:
    """By their paths on the server. They are read once, so that no request opens a file."""
    files = {
        f"/page/{file.name}": PageFile(file.read_bytes(), media_type)
        for suffix, media_type in MEDIA_TYPES.items()
        for file in FOLDER.glob(f"*{suffix}")
    }
    files["/"] = files.pop("/page/index.html")
    return files


@lru_cache(maxsize=64)  # an open line is parsed again at each update
def typeset(tex: str, display: bool) -> Json | None:
    """The formula's MathML as a tree, or None if the page should show the source instead."""
    if UNFAITHFUL.search(LATEX_TEXT.sub("", tex)) or len(re.findall(r"[\\{^_]", tex)) > MAX_COMMANDS_AND_GROUPS:
        return None
    try:
        mathml = LATEX.convert_with_local_state(tex, displaystyle=display)
        # XML knows few of HTML's named characters.
        root = ElementTree.fromstring(re.sub(r"&\w+;", lambda name: html.escape(html.unescape(name[0])), mathml))
        return _tree(root) if "".join(root.itertext()).strip() else None
    except (LatexError, ElementTree.ParseError, ValueError):
        return None


def _tree(node: ElementTree.Element, depth: int = 0) -> Json:
    if not node.tag.startswith("m") or depth > 50:
        raise ValueError("the formula holds a link, or is nested too deep to read")
    children = [_tree(child, depth + 1) for child in node]
    return {"tag": node.tag, "attributes": node.attrib, "text": node.text or "", "children": children}


@dataclass(frozen=True)
class MarkdownRequest:
    text: str
    state: markdown.State = markdown.State()


MARKDOWN_REQUEST = TypeAdapter(MarkdownRequest)


def parse_markdown(body: bytes) -> str:
    try:
        request = MARKDOWN_REQUEST.validate_json(body)
    except ValidationError:
        raise Refusal(400, "the body must hold `text`, and may hold the `state` of the last answer") from None
    if len(request.text + request.state.context + request.state.source) > MAX_MARKDOWN_CHARACTERS:
        raise Refusal(413, f"the text and the state have more than {MAX_MARKDOWN_CHARACTERS} characters")

    def fields(value: Any) -> Json:
        if isinstance(value, markdown.Inline) and value.tex:
            return vars(value) | {"math": typeset(value.tex, value.display)}
        return vars(value)

    return json.dumps(markdown.parse(request.text, request.state), default=fields)


def add_routes(app: FastAPI, service: Service) -> frozenset[str]:
    """Returns the paths of the static files, which need no API key."""
    files = load()

    async def page_file(request: Request) -> Response:
        return files[request.scope["path"]].response()

    one_at_a_time = asyncio.Lock()  # parsing takes Python's lock from the engine's thread

    @app.post("/markdown")
    async def parsed_markdown(request: Request) -> Response:
        request.scope["activity"].routine = True  # or each update of a reply would be a line in the log
        body = await read_small_body(request.stream())
        async with one_at_a_time:
            return Response(await run_in_threadpool(parse_markdown, body), media_type="application/json")

    for path in files:
        app.add_route(path, page_file, methods=["GET"])
    return frozenset(files)
