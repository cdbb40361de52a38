"""The files of the page at the server's address, and the headers that confine it."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI, Request, Response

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


def add_routes(app: FastAPI, service: Service) -> frozenset[str]:
    """Returns the paths of the static files, which need no API key."""
    files = load()

    async def page_file(request: Request) -> Response:
        return files[request.scope["path"]].response()

    for path in files:
        app.add_route(path, page_file, methods=["GET"])
    return frozenset(files)
