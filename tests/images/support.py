"""Pictures that the tests draw, and a web server on loopback that hands them out."""

import base64
import contextlib
import io
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from PIL import Image, ImageDraw


def drawn(colour="red", size=(96, 64), shape="ellipse"):
    image = Image.new("RGB", size, "white")
    side = min(size)
    low, high = side // 8, side * 7 // 8
    corners = [low, high, side // 2, low] if shape == "polygon" else [low, low]
    getattr(ImageDraw.Draw(image), shape)([*corners, high, high], fill=colour)
    return image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header gives this size, and whose pixels are missing."""
    file = saved(Image.new("1", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def encoded(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def data_url(file):
    return f"data:image/png;base64,{encoded(file)}"


def part(source):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": [text(p) if isinstance(p, str) else p for p in parts]}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, rest = self.path[1:].partition("/")
        status, headers = {
            "picture": (200, {}),
            "to": (302, {"Location": rest}),
            "circle": (307, {"Location": "/circle"}),
            "announced": (200, {"Content-Length": 2**30}),
            "endless": (200, {}),
            "silent": (200, {}),
        }.get(kind, (404, {}))
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(OSError):
            if kind == "picture":
                self.wfile.write(saved(drawn(rest)))
            elif kind in ("silent", "announced"):
                self.rfile.read()  # until the client hangs up
            while kind == "endless":
                self.wfile.write(bytes(2**20))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def web_server(host):
    with ThreadingHTTPServer((host, 0), _Handler) as server:
        server.asked, server.url = [], f"http://{host}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
