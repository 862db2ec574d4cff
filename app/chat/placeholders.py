"""Has a template write a marker for each image, and puts the image's own tokens there."""

from collections.abc import Callable
from contextlib import suppress

from ..errors import RequestError
from .content import Image, Part, split_parts
from .probes import Json

Render = Callable[[list[Json]], str]

_BEFORE, _AFTER = "tailrace0before", "tailrace0after"


def render_with_images(
    render: Render, messages: list[Json], images: list[Image], marker: str
) -> tuple[str, list[Image]]:
    """Also gives the images in the prompt's order, which tools' results may have changed."""
    by_mark = {image.mark: image for image in images}
    contents = [_split(message, by_mark) for message in messages]
    shown = [part for parts in contents for part in parts if isinstance(part, Image)]

    def attempt(as_parts: Callable[[str], bool], written: str) -> str:
        given = [
            message | {"content": _content(parts, as_parts(message["role"]), written)}
            if parts
            else message
            for message, parts in zip(messages, contents, strict=True)
        ]
        first, *others = render(given).split(marker)
        if len(others) != len(shown):
            raise RequestError(
                f"The chat template wrote {marker} {len(others)} times for {len(shown)} images.",
                "messages",
            )
        pairs = zip(shown, others, strict=True)
        return first + "".join(f"{image.placeholders}{text}" for image, text in pairs)

    with suppress(RequestError):
        return attempt(lambda _: True, ""), shown
    # Many templates take parts only from the user, and some take none.
    written = _written_for_user(render, marker)
    with suppress(RequestError):
        return attempt(lambda role: role == "user", written), shown
    return attempt(lambda _: False, written), shown


def _split(message: Json, by_mark: dict[str, Image]) -> list[Part]:
    """Empty if the message has no image."""
    content = message["content"]
    parts = split_parts(content, by_mark) if isinstance(content, str) else []
    return parts if any(isinstance(part, Image) for part in parts) else []


def _content(parts: list[Part], as_parts: bool, written: str) -> str | list[Json]:
    if as_parts:
        return [
            {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
        ]
    return "".join(part if isinstance(part, str) else written for part in parts)


def _written_for_user(render: Render, marker: str) -> str:
    """The marker, with whatever the template puts around it."""
    content = _content([_BEFORE, Image(""), _AFTER], True, "")
    with suppress(RequestError):
        prompt = render([{"role": "user", "content": content}])
        between = prompt.partition(_BEFORE)[2].rpartition(_AFTER)[0]
        if between.count(marker) == 1:
            return between
    return marker
