"""A server in front of a real MinIO, with the ways of another provider."""

import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

PASSED_ON = ("content-md5", "content-type", "if-match", "if-none-match", "range")


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes


class Front:
    """Each rule may change a request's headers, or refuse it with a status, a code and a message.

    It checks no signature, and signs what it passes on.
    """

    def __init__(self, minio, *rules):
        self._minio, self._rules = minio, rules
        front = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                status, headers, body = front._answer(self)
                self.send_response_only(status)
                for name, value in headers:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

            do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        self.access_key = self.secret_key = "anybody"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, asked):
        body, address = asked.rfile.read(int(asked.headers.get("Content-Length", 0))), urlsplit(asked.path)
        headers = {name.lower(): value for name, value in asked.headers.items() if name.lower() in PASSED_ON}
        request = Request(asked.command, address.path, parse_qs(address.query, True), headers, body)
        if refusal := next(filter(None, (rule(request) for rule in self._rules)), None):
            status, code, message = refusal
            return status, [], f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
        target = address.path if "X-Amz-Signature" in request.query else asked.path
        signed = AWSRequest(asked.command, self._minio.url + target, headers, body)
        S3SigV4Auth(Credentials(self._minio.access_key, self._minio.secret_key), "s3", "us-east-1").add_auth(signed)
        with closing(HTTPConnection("127.0.0.1", self._minio.port)) as minio:
            minio.request(asked.command, target, body, dict(signed.headers))
            reply = minio.getresponse()
            return reply.status, [x for x in reply.getheaders() if x[0].lower() != "transfer-encoding"], reply.read()


def ignoring(header):
    """As on Google Cloud Storage, whose conditions for writes have other names."""
    return lambda request: request.method == "PUT" and request.headers.pop(header, None) and None


def object_lock(request):
    """As on AWS, in a bucket with a default retention."""
    if request.method == "PUT" and "content-md5" not in request.headers:
        return 400, "InvalidRequest", "Content-MD5 OR x-amz-checksum- HTTP header is required"
    return None


def hiding_missing_keys(minio):
    """As on AWS, for a user without s3:ListBucket."""

    def rule(request):
        key = request.path.split("/", 2)[2:]
        if request.method in ("GET", "HEAD") and not (key and key[0] in minio.keys(key[0])):
            return 403, "AccessDenied", "User is not authorized to perform: s3:ListBucket"
        return None

    return rule


def refusing_reads(part_of_name, *refusal):
    return lambda request: request.method in ("GET", "HEAD") and part_of_name in request.path and refusal


class R2:
    """Equal parts, and one write a second to a key."""

    def __init__(self):
        self.throttled, self._written, self._part_sizes = 0, {}, []

    def __call__(self, request):
        if "partNumber" in request.query:
            self._part_sizes.append(len(request.body))
        elif request.method == "POST" and "uploadId" in request.query:
            *others, last = self._part_sizes
            self._part_sizes = []
            if len(set(others)) > 1 or last > max(others, default=last):
                return 400, "InvalidPart", "All non-trailing parts must have the same length."
        elif request.method in ("PUT", "DELETE"):
            if time.monotonic() - self._written.get(request.path, 0) < 1:
                self.throttled += 1
                return 429, "TooManyRequests", "Reduce your concurrent request rate for the same object."
            self._written[request.path] = time.monotonic()
        return None
