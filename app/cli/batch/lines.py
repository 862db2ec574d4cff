"""The two kinds of line: a plain request with its answer, and OpenAI's batch format."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from ...api.http.body import Json, parse, validate
from ...api.openai.chat import ChatRequest
from ...api.openai.completions import CompletionRequest
from ...api.openai.dialect import OPENAI
from ...api.openai.schemas import GenerationRequest
from ...api.retrieval.embeddings import EmbeddingRequest
from ...api.retrieval.schemas import PoolingRequest
from ...api.retrieval.scores import RerankRequest, ScoreRequest
from ...errors import RequestError, TailraceError, excerpt
from .job import Job

Request = GenerationRequest | PoolingRequest

_SCHEMAS: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), RerankRequest),
    **dict.fromkeys(("/score", "/v1/score"), ScoreRequest),
}
# A plain line is the request whose field it has first here, or else a completion.
_TELLING_FIELDS: dict[str, type[Request]] = {
    "messages": ChatRequest,
    "prompt": CompletionRequest,
    "input": EmbeddingRequest,
    "query": RerankRequest,
    **dict.fromkeys(("queries", "text_1", "data_1"), ScoreRequest),
}
_STAMP = re.compile(r"batch_req_(\w+-\w+-\w+)_(\d{1,18})", re.ASCII)
OUTPUT_STARTS = b'{"line":', b'{"id":"batch_req_'


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    content: bytes
    is_openai: bool
    custom_id: Any = None
    first_use: int | None = None  # the line that had this custom_id first

    def request(self, defaults: Json) -> Request:
        data = _parse(self.content)
        if self.is_openai:
            schema, data = self._unwrap(data)
        else:
            told = (kind for name, kind in _TELLING_FIELDS.items() if data.get(name) is not None)
            schema = next(told, CompletionRequest)
        given = {key: value for key, value in data.items() if value is not None}
        return validate(defaults | given | {"stream": False, "stream_options": None}, schema)

    def output(self, job: Job, result: Json | TailraceError) -> bytes:
        body = OPENAI.error_body(result) if isinstance(result, TailraceError) else result
        if not self.is_openai:
            return msgspec.json.encode({"line": self.number, "job": str(job)} | body) + b"\n"
        status = result.status if isinstance(result, TailraceError) else 200
        name = f"req_{job}_{self.number}"
        record = {
            "id": f"batch_{name}",
            "custom_id": self.custom_id,
            "response": {"status_code": status, "request_id": name, "body": body},
            "error": body.get("error"),
        }
        return msgspec.json.encode(record) + b"\n"

    def _unwrap(self, data: Json) -> tuple[type[Request], Json]:
        if not isinstance(self.custom_id, str):
            raise RequestError("A batch line needs a custom_id, which is a string.", "custom_id")
        if self.first_use != self.number:
            raise RequestError(
                f"Line {self.first_use} has the custom_id {excerpt(self.custom_id)} too.",
                "custom_id",
            )
        if (method := data.get("method") or "POST") not in ("POST", "post"):
            raise RequestError(f"method must be POST, not {excerpt(method)}.", "method")
        if not isinstance(url := data.get("url"), str) or url not in _SCHEMAS:
            raise RequestError(
                f"url must be one of {', '.join(_SCHEMAS)}, not {excerpt(url)}.", "url"
            )
        if not isinstance(body := data.get("body"), dict):
            raise RequestError("body must be a JSON object.", "body")
        return _SCHEMAS[url], body


def classify(contents: dict[int, bytes], only_openai: bool) -> dict[int, Line]:
    """A line that is not JSON gets its error in the format of the first line that is."""
    lines, first_uses = dict[int, Line](), dict[str, int]()
    for number, content in contents.items():
        try:
            data = parse(content)
        except RequestError:
            continue
        wrapped = data.keys() & {"custom_id", "body"} and not data.keys() & _TELLING_FIELDS
        name = data.get("custom_id")
        first_use = first_uses.setdefault(name, number) if isinstance(name, str) else None
        lines[number] = Line(number, content, only_openai or bool(wrapped), name, first_use)
    usual = next((line.is_openai for line in lines.values()), only_openai)
    return {n: lines.get(n) or Line(n, content, usual) for n, content in contents.items()}


def _parse(content: bytes) -> Json:
    try:
        content.decode()
        return parse(content)
    except UnicodeError:
        raise RequestError("The line is not UTF-8; save the file as UTF-8.") from None
    except RequestError as error:  # the parser counts lines too, and has seen only one
        raise RequestError(str(error).replace("line 1 column ", "column ")) from None


class Stamp(NamedTuple):
    """What an output line says of itself. `job` is empty if Tailrace did not write it."""

    job: str
    number: int
    failed: bool


class _Written(msgspec.Struct):
    line: Any = None
    job: Any = None
    id: Any = None
    error: Any = None


def read_stamp(output: bytes) -> Stamp:
    try:
        written = msgspec.json.decode(output, type=_Written)
    except (ValueError, RecursionError):  # cut short, or zeroed by a power cut
        return Stamp("", 0, failed=output.startswith((b"{", b"\0")) or output.isspace())
    name = f"batch_req_{written.job}_{written.line}" if written.job else str(written.id)
    job, number = found.groups() if (found := _STAMP.fullmatch(name)) else ("", 0)
    return Stamp(job, int(number), failed=written.error is not None)
