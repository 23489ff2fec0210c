"""`framequeue webhooks listen`"""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from framequeue.cli.render.terminal import note, printable
from framequeue.client.webhooks import verify_webhook
from framequeue.schema.errors import JobError

LARGEST_BODY = 8 * 2**20


def receive(host: str, port: int, secret: str, *, as_json: bool) -> None:
    printing = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        timeout = 15

        def do_POST(self) -> None:
            length = self.headers.get("Content-Length", "")
            body = self.rfile.read(min(int(length), LARGEST_BODY)) if length.isdecimal() else b""
            try:
                verify_webhook(body, dict(self.headers), secret)
            except JobError as error:
                note(f"refused: {error}")
                self.send_error(401, "Not verified")
                return
            event, id = json.loads(body), self.headers["webhook-id"]
            lines = [f"{id}: {event['type']}, verified", *json.dumps(event, indent=2, ensure_ascii=False).split("\n")]
            with printing:
                print(json.dumps({"id": id} | event) if as_json else "\n".join(map(printable, lines)), flush=True)
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_: object) -> None:
            pass

    with ThreadingHTTPServer((host, port), Handler) as server, suppress(KeyboardInterrupt):
        note(f"listening: give http://{host}:{server.server_port}/ as a job's webhook")
        server.serve_forever()
