"""Serves the playground's static files."""

from importlib.resources import files

from fastapi import APIRouter, Response

router = APIRouter()

_TYPES = {"css": "text/css", "html": "text/html", "js": "text/javascript", "svg": "image/svg+xml"}
_ASSETS = [
    file.name for file in files(__name__).iterdir() if file.name.endswith((".css", ".js", ".svg"))
]
_HEADERS = {
    # The browser itself then refuses anything from elsewhere, and any script in a model's output.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

FILES = {"/": "index.html"} | {f"/playground/{name}": name for name in _ASSETS}


def _serve(path: str, name: str) -> None:
    content, kind = (files(__name__) / name).read_bytes(), _TYPES[name.rpartition(".")[2]]

    @router.api_route(path, methods=["GET", "HEAD"], include_in_schema=False)
    async def static_file() -> Response:
        return Response(content, headers=_HEADERS, media_type=kind)


for _path, _name in FILES.items():
    _serve(_path, _name)
