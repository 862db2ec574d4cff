"""The limits on images."""

MAX_BYTES = 20 * 2**20
MAX_PIXELS = 8192 * 6144  # a phone's 50 megapixels. Decoding one takes 400 MB
MAX_SIDE = 65_535  # as in JPEG and GIF. Resizing takes memory for each row and column
MAX_REQUEST_BYTES = 64 * 2**20
MAX_REQUEST_PIXELS = 2**29
MAX_RESIZED_PIXELS = 2**27  # of a request, as the model sees them
FILES_IN_MEMORY, RESIZED_IN_MEMORY = 2**22, 2**24  # bytes of a request; the rest wait on disk
MAX_HELD_BYTES = 2**31  # of all requests' resized pixels; beyond it, the next ones wait
PREPARED_AT_ONCE = 8  # requests, each of which may go past that limit
MAX_REDIRECTS = 5
FETCH_SECONDS = 10.0


class BadImage(Exception):
    """Its message is the cause, as a clause. The caller says which image it was."""


class ByteBudget:
    """Counts a request's bytes as they arrive."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, more: int, file_size: int) -> None:
        self._spent += more
        if file_size > MAX_BYTES:
            raise BadImage(f"it is over {MAX_BYTES // 2**20} MiB")
        if self._spent > MAX_REQUEST_BYTES:
            raise BadImage(f"a request's images may have {MAX_REQUEST_BYTES // 2**20} MiB in all")
