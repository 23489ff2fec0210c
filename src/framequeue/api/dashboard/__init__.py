"""The dashboard: an empty page and its scripts, which ask the API for everything with the user's key."""

from pathlib import Path

from fastapi import APIRouter, Response

from framequeue.schema.errors import JobError

TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {file.name: file for file in Path(__file__).with_name("static").iterdir() if file.suffix in TYPES}
HEADERS = {
    # Nothing from another host, and no text can become a script.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


@router.get("/static/{name}")
def static_file(name: str) -> Response:
    if name not in FILES:
        raise JobError("not_found", f"the dashboard has no file {name!r}")
    return Response(FILES[name].read_bytes(), headers=HEADERS, media_type=TYPES[FILES[name].suffix])


@router.get("/")
@router.get("/docs")
def page() -> Response:
    return static_file("index.html")
