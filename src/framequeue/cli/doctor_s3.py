"""What `doctor` tries on an S3 server. It removes each file that it writes."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import BytesIO
from typing import Literal

import httpx

from framequeue.cli.finding import Finding
from framequeue.schema.errors import JobError, SetupError
from framequeue.schema.formatting import duration
from framequeue.schema.job import new_id
from framequeue.settings import Settings
from framequeue.storage.driver import ABSENT
from framequeue.storage.s3 import S3Driver
from framequeue.storage.s3_connection import Connection, Server
from framequeue.storage.s3_faults import WHICH_SERVER, s3_faults

CONTENT = b"doctor"
HOUR = 3600


def examine_store(settings: Settings) -> Iterator[Finding]:
    """For a store that can be written and read."""
    store, inputs = S3Driver.of_store(str(settings.storage_url), settings), Server.of_inputs(settings)
    listing = "allow s3:ListBucket on the bucket; without it a missing key is refused, and the API is never ready"
    yield from _unless_refused(lambda: (store.size("inputs/probe"), next(store.walk("inputs/"), None)), listing)
    parts = "allow s3:ListBucketMultipartUploads on the bucket; without it no unused file is removed"
    yield from _unless_refused(lambda: store.drop_partial("inputs/", math.inf), parts)
    yield _presigned_upload(store)
    has_outputs = inputs.endpoint == settings.s3_endpoint_url
    yield _conditional_write(store, f"inputs/{new_id()}.0", "fault" if has_outputs else "note")
    yield from _versions(store)
    if has_outputs and inputs.endpoint and not settings.input_s3_endpoint_url:
        yield Finding("note", "storage", "s3:// inputs are looked for on the store's server, not on AWS", WHICH_SERVER)
    try:
        with s3_faults("s3:// inputs", ours=False):
            if Connection(inputs).is_anonymous:
                advice = "set FRAMEQUEUE_INPUT_S3_ACCESS_KEY and _SECRET_KEY, or give this host a role"
                yield Finding("note", "storage", "s3:// inputs have no credentials, so they must be public", advice)
    except (JobError, ValueError) as error:
        yield Finding("fault", "storage", str(error), "mend the FRAMEQUEUE_INPUT_S3 settings, or boto3's")


def examine_output(settings: Settings, url: str) -> Iterator[Finding]:
    if not re.fullmatch(r"s3://[\w.-]+(/.*)?", url):
        raise SetupError("--out takes s3://BUCKET/PREFIX")
    output = S3Driver(Connection(Server.of_inputs(settings)), url)
    advice = "a batch lists, reads, writes and deletes there, with the credentials for s3:// inputs"
    if refusals := list(_unless_refused(lambda: next(output.walk(), None), advice)):
        yield from refusals
    else:
        yield _conditional_write(output, f".doctor-{new_id()}", "fault")
        yield from _versions(output)


def _unless_refused(request: Callable[[], object], advice: str) -> Iterator[Finding]:
    try:
        request()
    except (JobError, ValueError) as error:
        yield Finding("fault", "storage", str(error), advice)


@contextmanager
def _removing(driver: S3Driver, name: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        with suppress(JobError):
            driver.delete(name)
        raise
    driver.delete(name)


def _presigned_upload(store: S3Driver) -> Finding:
    advice = "FRAMEQUEUE_S3_PUBLIC_URL must be the store's address as callers see it, and a proxy must pass Host on"
    try:
        if not (address := store.presign_upload(name := f"uploads/{new_id()}", HOUR, len(CONTENT))):
            cause = "the credentials are missing, or end within ten minutes"
            cause = cause if store.signer else "the bucket demands a checksum, as with Object Lock"
            return Finding("note", "storage", f"large uploads pass through the API, since {cause}")
        with _removing(store, name):
            reply = httpx.put(address.url, content=CONTENT)
            if not reply.is_success:
                said = ": ".join(re.findall(r"<(?:Code|Message)>([^<]*)", reply.text)) or reply.reason_phrase
                return Finding("fault", "storage", f"a presigned upload got {reply.status_code} {said}", advice)
            if store.size(name) != len(CONTENT):
                return Finding("fault", "storage", "a presigned upload did not arrive in the store", advice)
    except httpx.TransportError as error:  # In a container, the callers' address may well lead nowhere.
        text = f"a presigned upload cannot reach {error.request.url.netloc.decode()} from here: {error}"
        return Finding("note", "storage", text, advice)
    except JobError as error:
        return Finding(
            "fault", "storage", f"a presigned upload could not be tried: {error}", "check the store's policy"
        )
    shorter = ", when its temporary credentials end" if address.seconds < HOUR else ""
    return Finding("ok", "storage", f"a presigned upload works, and expires after {duration(address.seconds)}{shorter}")


def _conditional_write(driver: S3Driver, name: str, level: Literal["note", "fault"]) -> Finding:
    advice = "a batch cannot have its output there; give it a folder or another server"
    try:
        with _removing(driver, name):
            version = driver.write(name, BytesIO(CONTENT), ABSENT)
            if not driver.honours_conditions(name, CONTENT):
                return Finding(
                    level, "storage", f"the server of {driver.url} ignores If-Match or If-None-Match", advice
                )
            driver.write(name, BytesIO(CONTENT), version)
    except JobError as error:
        return Finding(level, "storage", f"a conditional write failed: {error}", advice)
    return Finding("ok", "storage", f"{driver.url} honours conditional writes")


def _versions(driver: S3Driver) -> Iterator[Finding]:
    if driver.keeps_versions:
        advice = "give the bucket a lifecycle rule that expires noncurrent versions"
        yield Finding("note", "storage", f"{driver.url} has versions, so what is deleted may stay", advice)
