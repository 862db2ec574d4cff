"""Measures a JSON text's structure without building it.

A parser holds the GIL, and so the event loop, for as long as it runs. NumPy does not.
"""

import numpy as np

from ...errors import RequestError

MAX_DEPTH = 64
MAX_VALUES = 2**21
MAX_KEYS = 2**18
MAX_CONTAINERS = 2**17


def check_structure(body: bytes) -> None:
    if len(body) <= MAX_CONTAINERS and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    marks = text[~np.logical_xor.accumulate(text == ord('"'))]  # all that is outside strings
    opens, closes = ((marks == ord(one)) | (marks == ord(other)) for one, other in ("[{", "]}"))
    depths = (opens.view(np.int8) - closes.view(np.int8)).cumsum(dtype=np.int32)
    if depths.max(initial=0) > MAX_DEPTH:
        raise RequestError(f"The JSON is nested more than {MAX_DEPTH} levels deep.")
    for found, limit, what in (
        (opens, MAX_CONTAINERS, "lists and objects"),
        (marks == ord(":"), MAX_KEYS, "keys"),
        (marks == ord(","), MAX_VALUES, "values"),
    ):
        if np.count_nonzero(found) > limit:
            raise RequestError(f"The JSON holds more than {limit:,} {what}.")
