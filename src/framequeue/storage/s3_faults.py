"""What each of S3's errors means for a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError, ParamValidationError

from framequeue.schema.addresses import without_secrets_in
from framequeue.schema.errors import JobError, TransientError
from framequeue.storage.driver import FileChanged, NoCredentials, StoreUnavailable

TRANSIENT_CODES = {"RequestTimeout", "SlowDown", "ExpiredToken", "RequestTimeTooSkewed"}
NOT_IMPLEMENTED = 501
LONGEST_EXPLANATION = 600  # AWS names the user, the action and the resource.
WHICH_SERVER = "FRAMEQUEUE_INPUT_S3_REGION (for AWS) or FRAMEQUEUE_INPUT_S3_ENDPOINT_URL says where your buckets are"


@contextmanager
def s3_faults(what: str, *, ours: bool) -> Iterator[None]:
    """A refusal by our own store is never the job's fault. Only its word that a file is gone or archived is final."""
    what = without_secrets_in(what)
    try:
        yield
    except ClientError as error:
        raise _meaning(error.response, what, ours=ours) from error
    except (BotoCoreError, OSError) as error:
        cause = without_secrets_in(str(error))  # It may quote the endpoint's address.
        if isinstance(error, ParamValidationError):  # It quotes the bucket's name, with any password before it.
            cause = "S3 takes no such name of a bucket or key"
            if not ours:
                raise JobError("input_refused", f"cannot read {what}: {cause}") from error
        transient = StoreUnavailable if ours else TransientError
        raise transient("storage_unavailable", f"S3 failed for {what}: {cause}") from error


def status_of(reply: dict[str, Any]) -> int:
    return int(reply["ResponseMetadata"].get("HTTPStatusCode", 500))


def _meaning(reply: dict[str, Any], what: str, *, ours: bool) -> JobError:
    status, error = status_of(reply), reply.get("Error", {})
    code = error.get("Code", status)
    if code == "NoSuchKey" or (status == 404 and not ours):
        advice = f"; {WHICH_SERVER}" if code == "NoSuchBucket" else ""
        return JobError("input_not_found", f"{what} does not exist ({code}){advice}")
    if status == 412 or code == "ConditionalRequestConflict":
        return FileChanged.of(what)
    if code == "InvalidObjectState":
        return JobError("input_archived", f"{what} is archived ({code}); restore it first")
    explanation = without_secrets_in(error.get("Message") or "")[:LONGEST_EXPLANATION].rstrip(".")
    message = f"S3 answered {code} for {what}" + (f": {explanation}" if explanation else "")
    if lacks_credentials := status in (401, 403) and reply["ResponseMetadata"].get("Anonymous"):
        message += "; no credentials for S3 were found, so only public buckets can be used"
    if ours:
        return StoreUnavailable("storage_unavailable", message)
    if (status >= 500 and status != NOT_IMPLEMENTED) or status == 429 or code in TRANSIENT_CODES:
        return TransientError("storage_unavailable", message)
    return (NoCredentials if lacks_credentials else JobError)("input_refused", message)
