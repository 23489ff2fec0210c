"""A bucket's events, in each of the envelopes in which S3, MinIO and AWS's other services send them."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, ClassVar
from urllib.parse import unquote_plus

from pydantic import AliasPath, BaseModel, Field, ValidationError

from framequeue.api.parsing.bodies import MAX_DEPTH, TOO_DEEP, parse_json
from framequeue.schema.errors import JobError, explain

MAX_EVENTS = 1000
WAYS_TO_CREATE = ("Put", "Post", "Copy", "CompleteMultipartUpload")


class Change(BaseModel):
    """One of S3's own `Records`."""

    event: str = Field(validation_alias="eventName")
    bucket: str = Field(validation_alias=AliasPath("s3", "bucket", "name"))
    given_key: str = Field(validation_alias=AliasPath("s3", "object", "key"))
    etag: str = Field("", validation_alias=AliasPath("s3", "object", "eTag"), pattern=r"^\S*$")
    version: str | None = Field(None, validation_alias=AliasPath("s3", "object", "versionId"))

    key_is_encoded: ClassVar[bool] = True

    @property
    def decoded_key(self) -> str:
        return unquote_plus(self.given_key)

    @property
    def is_new_content(self) -> bool:
        """MinIO also calls it a creation when an object gets tags or a hold."""
        return self.event.removeprefix("s3:") in {f"ObjectCreated:{how}" for how in WAYS_TO_CREATE}


class EventBridgeChange(Change):
    event: str = Field(validation_alias="detail-type")
    bucket: str = Field(validation_alias=AliasPath("detail", "bucket", "name"))
    given_key: str = Field(validation_alias=AliasPath("detail", "object", "key"))
    etag: str = Field("", validation_alias=AliasPath("detail", "object", "etag"), pattern=r"^\S*$")
    version: str | None = Field(None, validation_alias=AliasPath("detail", "object", "version-id"))

    key_is_encoded: ClassVar[bool] = False  # It may be: AWS does not say.

    @property
    def is_new_content(self) -> bool:
        return self.event == "Object Created"


def read_changes(body: Any) -> list[Change]:
    try:
        changes = list(islice(_unwrap(body), MAX_EVENTS + 1))
    except ValidationError as error:
        raise _refusal(explain(error)) from error
    if len(changes) > MAX_EVENTS:
        raise JobError("invalid_request", f"a notification may have {MAX_EVENTS} records")
    return changes


def _refusal(cause: str) -> JobError:
    return JobError("invalid_request", f"this is not an S3 notification: {cause}")


def _unwrap(envelope: Any, depth: int = 0) -> Iterator[Change]:
    """Envelopes nest, as when S3 tells SNS, which tells SQS, which calls a Lambda function."""
    if depth > MAX_DEPTH:
        raise JobError("too_large", TOO_DEEP)
    match envelope:
        case {"Records": list(records)} | {"Messages": list(records)} | list(records):
            for record in records:
                yield from _unwrap(record, depth + 1)
        case {"eventName": _}:
            yield Change.model_validate(envelope)
        case {"detail-type": _, "source": "aws.s3"}:
            yield EventBridgeChange.model_validate(envelope)
        case {"Sns": {"Message": str(text)}} | {"Message": str(text)} | {"body": str(text)} | {"Body": str(text)}:
            yield from _unwrap(parse_json("the message in the envelope", text), depth + 1)
        case {"body": dict(parsed)}:
            yield from _unwrap(parsed, depth + 1)
        case {"Event": "s3:TestEvent"}:
            return
        case _:
            raise _refusal("it has no Records, and is no envelope of EventBridge, SNS or SQS around one")
