import asyncio
import re

from tailrace.bench.client import measure

STREAM = b'data: {"choices": [], "usage": {"completion_tokens": 3}}\n\ndata: [DONE]\n\n'


async def answer_once(reader, writer):
    """Leaves the connection open, and drops it at the next request."""
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
    writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(STREAM), STREAM))
    await reader.read(1)
    writer.close()


def test_a_server_that_drops_used_connections_is_still_measured():
    async def run():
        async with await asyncio.start_server(answer_once, "127.0.0.1", 0) as server:
            port = server.sockets[0].getsockname()[1]
            return await measure(f"127.0.0.1:{port}", ["cpu-batch"], ["any"], None)

    (result,) = asyncio.run(run())
    assert (result.requests, result.output_tokens) == (32, 96)
