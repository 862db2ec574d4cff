"""Keeps the hub's credentials out of messages."""

import re

from huggingface_hub import get_token
from huggingface_hub.errors import LocalEntryNotFoundError

from ..errors import first_line

_URL_CREDENTIALS = re.compile(r"(?<=://)[^/]*@")
_URL_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")  # a download's URL is signed there
_AUTHORIZATION = re.compile(r"\b(Bearer|Basic) [^\s'\"]+")


def redacted(error: Exception) -> str:
    """The first line of a library's error, which may quote a URL or a header."""
    if isinstance(error, LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__  # it blames the connection, whatever the hub said
    text = _URL_QUERY.sub(r"\1", _URL_CREDENTIALS.sub("***@", first_line(error)))
    if token := get_token():
        text = text.replace(token, "***")
    return _AUTHORIZATION.sub(r"\1 ***", text)
