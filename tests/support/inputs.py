"""Small inputs whose colours say which they are, and a web server for them."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import av
from PIL import Image

from tests.support.servers import eventually

MEDIA = Path(__file__).resolve().parents[3] / "shared" / "media"
REAL_MEDIA = MEDIA / "real"
RED, GREEN, BLUE = [255, 0, 0], [0, 255, 0], [0, 0, 255]


def picture(colour=RED, size=(64, 48), format="PNG"):
    return encoded(Image.new("RGB", size, tuple(colour)), format)


def encoded(image, format="PNG"):
    image.save(file := BytesIO(), format)
    return file.getvalue()


def video(frames):
    """Lossless, at one frame a second. A frame is a picture or a colour."""
    images = [x if isinstance(x, Image.Image) else Image.new("RGB", (64, 48), tuple(x)) for x in frames]
    with av.open(file := BytesIO(), "w", format="mov") as container:
        stream = container.add_stream("png", rate=1, width=images[0].width, height=images[0].height, pix_fmt="rgb24")
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return file.getvalue()


class Gate:
    """Keeps the `echo` model busy from `hold` until `open`."""

    def __init__(self, folder):
        self.path = folder / "gate"
        self._entered = folder / "gate.entered"

    def hold(self, api, **fields):
        job = api.submit("gate", params={"gate": str(self.path)}, **fields)
        eventually(self._entered.exists)
        return job

    def open(self):
        self.path.touch()


@contextmanager
def web_server(answer):
    """`answer(request)` gives a status, headers and a body. Yields the server's port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
