"""A job request from JSON or from a form. A form's files stream to the store as they arrive."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from framequeue.api.parsing.bodies import MAX_JSON_BYTES, as_text, parse_json
from framequeue.api.parsing.incoming_files import IncomingFile, IncomingFiles, percent_decoded, read_body
from framequeue.schema.errors import JobError, validated
from framequeue.schema.request import JobRequest
from framequeue.tasks.submission import MAX_RECORD_BYTES

MAX_FIELDS = 4096
JSON_FIELDS = ("params", "metadata", "inputs")

ParserEvent = tuple[str, bytes]


async def read_job_request(request: Request, incoming: IncomingFiles) -> JobRequest:
    media_type, options = parse_options_header(request.headers.get("content-type"))
    if media_type.lower() == b"multipart/form-data":
        document = _from_fields(await _read_multipart(request, options.get(b"boundary", b""), incoming))
    else:
        body = await read_body(request, MAX_JSON_BYTES)
        # `curl -d '{...}'` labels its JSON as a form.
        if media_type.lower() == b"application/x-www-form-urlencoded" and body[:1].isalpha():
            _check_field_count(body.count(b"&") + 1)
            document = _from_fields(await asyncio.to_thread(_form_fields, body))
        else:
            document = parse_json("the body", as_text("the body", body))
    return validated(JobRequest, document)


def _check_field_count(count: int) -> None:
    if count > MAX_FIELDS:
        raise JobError("too_large", f"a form may have {MAX_FIELDS} fields")


def _form_fields(body: bytes) -> list[tuple[str, str]]:
    fields = []
    for pair in filter(None, body.replace(b"+", b" ").split(b"&")):
        name, value = map(percent_decoded, pair.partition(b"=")[::2])
        fields.append((label := name.decode(errors="replace"), as_text(label, value)))
    return fields


def _from_fields(fields: list[tuple[str, str]]) -> dict[str, Any]:
    """Inputs keep the order of their fields."""
    document: dict[str, Any] = {}
    inputs: list[Any] = []
    for name, text in fields:
        if not text and name != "text":
            continue  # A browser sends the fields that were left blank.
        value = parse_json(name, text) if name in JSON_FIELDS else text
        if name in ("url", "text"):
            inputs.append({name: value})
        elif name == "inputs":
            inputs += value if isinstance(value, list) else [value]
        elif name == "file":
            raise JobError("invalid_request", "`file` needs a multipart form; with curl, use -F file=@PATH")
        elif name in document:
            raise JobError("invalid_request", f"the form has {name!r} twice")
        else:
            document[name] = value
    return document | {"inputs": inputs}


async def _events(request: Request, boundary: bytes) -> AsyncIterator[ParserEvent]:
    """The parser calls back synchronously; this turns its calls into something that can be awaited between."""
    events: list[ParserEvent] = []
    callbacks: Any = {
        f"on_{name}": lambda data=b"", start=0, end=0, name=name: events.append((name, data[start:end]))
        for name in ("header_field", "header_value", "header_end", "headers_finished", "part_data", "part_end", "end")
    }
    ended = False
    try:
        parser = MultipartParser(boundary, callbacks)
        async for chunk in request.stream():
            parser.write(chunk)
            for event in events:
                ended = ended or event[0] == "end"
                yield event
            events.clear()
    except FormParserError as error:
        raise JobError("malformed_request", f"the form cannot be read: {error}") from error
    if not ended:
        raise JobError("malformed_request", "the form stops before its closing boundary")


async def _read_multipart(request: Request, boundary: bytes, incoming: IncomingFiles) -> list[tuple[str, str]]:
    """The form's fields, with each file replaced by a `url` field that has its address in the store."""
    fields: list[tuple[str, str]] = []
    headers: dict[bytes, bytes] = {}
    header_name = header_value = b""
    name, file_name, text = "", "", bytearray()
    file: IncomingFile | None = None
    held = 0
    async for kind, data in _events(request, boundary):
        if kind == "part_data" and file:
            await file.write(data)
            continue
        if (held := held + len(data) + 1) > 2 * MAX_RECORD_BYTES:
            raise JobError("too_large", f"a form's fields may take {MAX_RECORD_BYTES} bytes; a file goes in `file`")
        match kind:
            case "header_field":
                header_name += data
            case "header_value":
                header_value += data
            case "header_end":
                headers[header_name.lower()] = header_value
                header_name = header_value = b""
            case "headers_finished":
                _, options = parse_options_header(headers.pop(b"content-disposition", b""))
                name = options.get(b"name", b"").decode(errors="replace")
                file_name = options.get(b"filename", b"").decode(errors="replace")
                file, text = incoming.begin() if name == "file" else None, bytearray()
            case "part_data":
                text += data
            case "part_end":
                _check_field_count(len(fields) + 1)
                fields.append(("url", await incoming.finish(file, file_name)) if file else (name, as_text(name, text)))
    return fields
