"""Gets the bytes behind an image's URL: a data URL, or one on a host that the operator lists."""

import asyncio
import base64
from collections.abc import Sequence
from urllib.parse import unquote, unquote_to_bytes

import aiohttp
from yarl import URL

from ..errors import excerpt
from .limits import FETCH_SECONDS, MAX_REDIRECTS, BadImage, ByteBudget

_REDIRECTS = 301, 302, 303, 307, 308
_LONGEST_URL = 8192
_HEADERS = {"Accept": "image/png, image/jpeg, image/webp, image/gif", "Accept-Encoding": "identity"}


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_data_url(url: str, budget: ByteBudget) -> bytes:
    """The file's own header tells its format, since clients often state the wrong one."""
    head, _, payload = url.partition(",")
    if head[5:11].lower() in ("video/", "audio/"):
        raise BadImage("video and audio are not supported")
    size = len(payload) * 3 // 4
    budget.spend(size, size)
    if not head.lower().endswith(";base64"):
        return unquote_to_bytes(payload)
    try:
        return base64.urlsafe_b64decode(unquote(payload) + "==")  # takes both alphabets
    except ValueError:
        raise BadImage("its data is not valid base64") from None


async def fetch(url: str, domains: Sequence[str], budget: ByteBudget) -> bytes:
    """Every hop is checked before it is asked. No proxy, cookie or compression is used."""
    try:
        target = _allowed(URL(url if len(url) <= _LONGEST_URL else ""), domains, "it is on")
        async with (
            asyncio.timeout(FETCH_SECONDS),
            aiohttp.ClientSession(
                headers=_HEADERS, cookie_jar=aiohttp.DummyCookieJar(), auto_decompress=False
            ) as session,
        ):
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(target, allow_redirects=False) as response:
                    location = response.headers.get("Location")
                    if response.status not in _REDIRECTS or not location:
                        return await _body(response, budget)
                target = _allowed(target.join(URL(location)), domains, "it redirects to")
    # A library's message may quote the URL, and with it a password or a signature.
    except TimeoutError:
        raise BadImage(f"it did not arrive within {FETCH_SECONDS:g} s") from None
    except ValueError:
        raise BadImage("its URL is not valid") from None
    except (aiohttp.ClientError, OSError) as error:
        raise BadImage(f"it could not be fetched ({type(error).__name__})") from None
    raise BadImage(f"it redirects more than {MAX_REDIRECTS} times")


def _allowed(url: URL, domains: Sequence[str], relation: str) -> URL:
    """Takes the parsed URL that will be fetched, so that no second parser can read it otherwise."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise BadImage(
            f"{relation} no http or https URL, and local files are never read; "
            "send a data URL, such as data:image/png;base64,..."
        )
    names = {name.rstrip(".") for name in (url.raw_host, url.host or "")}
    if not any(
        name == domain or (domain.startswith("*.") and name.endswith(domain[1:]))
        for name in names
        for domain in domains
    ):
        raise BadImage(
            f"{relation} the host {excerpt(url.raw_host)}, which --allowed-media-domains does not "
            "list; send a data URL"
        )
    return url


async def _body(response: aiohttp.ClientResponse, budget: ByteBudget) -> bytes:
    if response.status != 200:
        raise BadImage(f"its host answered {response.status}")
    budget.spend(0, response.content_length or 0)
    body = bytearray()
    async for chunk in response.content.iter_any():
        budget.spend(len(chunk), len(body) + len(chunk))
        body += chunk
    return bytes(body)
