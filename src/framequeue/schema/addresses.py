"""Reading an address, and removing its password and signature."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote

from framequeue.schema.file_names import address_kind

# The second form is a password with a `/`, `?` or `#` that nobody has escaped. Digits alone would be a port.
USER_INFO = re.compile(r"(?i)^([a-z][a-z0-9+.-]*://)(?:[^/?#]*@|[^/?#:\[]*:(?!\d*[/?#])[^@]*@)")
SIGNATURE = re.compile(
    r"(?i)(x-\w+-|q-|oauth_)?(signature|credential|security-token)|sig|hmac|temp_url_sig|__token__|hdn(ts|ea)"
    r"|(access|auth|private|oauth)[_-]?token|(api|auth)[_-]?key|authorization|tempauth|(client_)?secret|password"
)
# These change whenever an address is signed again. With no signature beside them they may mean anything.
SIGNING_TERMS = re.compile(
    r"(?i)x-(amz|goog)-.*|x-(oss|tos)-(algorithm|date|expires|signature-version|(additional-|signed)headers)|x-id"
    r"|(aws|oss)?accesskeyid|googleaccessid|exp(ires|iry)?|policy|key-pair-id|hash-algorithm|keyname|urlprefix"
    r"|response-(content-.*|cache-control|expires)|q-(sign-.*|ak|key-time|.*-list)|temp_url_.*|oauth_.*"
    r"|s(v|s|rt?|pr?|es?|t|ip?|dd|k(oid|tid|t|e|s|v)|[au]oid|cid)|rsc[cdelt]"
)
TOKEN = re.compile(r"(?i)token|jwt")
DIGEST_MARK = "sha256-"


def scheme(url: str) -> str:
    return url[:8].partition(":")[0].lower()  # A data address may be megabytes long.


def bucket_and_key(url: str) -> tuple[str, str]:
    """Keys are literal, as in the AWS CLI: `#`, `?`, `+` and `%` are part of the name."""
    bucket, _, key = url[len("s3://") :].partition("/")
    return bucket, key


def file_path(url: str) -> Path:
    return Path(unquote(re.sub(r"(?i)^file:(//(localhost)?)?", "", url), errors="surrogateescape"))


def without_secrets(address: str) -> str:
    """The address without its user, password and signature. What says which file it is stays, as it was spelt.

    So an address that is signed again gives the same, and so does one that has been through here.
    """
    address = USER_INFO.sub(r"\1", address)
    if not address[:8].lower().startswith(("http://", "https://")):
        return address  # An S3 key or a path may have a question mark of its own.
    rest, mark, fragment = address.partition("#")
    path, _, query = rest.partition("?")
    fields = [(unquote(field.partition("=")[0]).removeprefix("amp;"), field) for field in query.split("&")]
    if not any(SIGNATURE.fullmatch(name) or TOKEN.fullmatch(name) for name, _ in fields):
        return address
    if any(SIGNATURE.fullmatch(name) for name, _ in fields):
        fields = [(name, field) for name, field in fields if not SIGNING_TERMS.fullmatch(name)]
    kept = []
    for name, field in fields:
        if not (SIGNATURE.fullmatch(name) or TOKEN.fullmatch(name)):
            kept.append(field)
        elif TOKEN.fullmatch(name) and address_kind(path) not in ("image", "video"):
            kept.append(f"{name}={_digest(field.partition('=')[2])}")  # It may be all that tells two files apart.
    return path + ("?" if kept else "") + "&".join(kept) + mark + fragment


def _digest(token: str) -> str:
    if token.startswith(DIGEST_MARK):
        return token
    return DIGEST_MARK + hashlib.sha256(token.encode(errors="replace")).hexdigest()[:16]


def without_secrets_in(text: str) -> str:
    """A message, with `without_secrets` applied to each address in it."""
    return re.sub(r"(?i)\b[a-z][a-z0-9+.-]{0,15}://[^\s\"'<>]+", lambda found: without_secrets(found[0]), text)
