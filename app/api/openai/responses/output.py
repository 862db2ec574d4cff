"""Builds a response's items from a reply's events, and the stream that tells of each step."""

from msgspec import Raw

from ....chat.events import Call, CallArguments, CallStart, Event, Text, Thought
from ...agents import arguments_object, named_event
from ...http.body import Json
from .raw_input import RawInput
from .store import item_id
from .tools import Offer

_CALL_TYPES = {
    "function": "function_call",
    "custom": "custom_tool_call",
    "tool_search": "tool_search_call",
}
# For each type of item: how its id starts, the event that its text streams in, and that text's key.
_ITEMS = {
    "message": ("msg", "response.output_text", "text"),
    "reasoning": ("rs", "response.reasoning_text", "text"),
    "function_call": ("fc", "response.function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "response.custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", "", "arguments"),
}


class Output:
    def __init__(self, response_id: str, offered: dict[str, Offer], stream: bool) -> None:
        self.items: list[Json] = []
        self.unsent_logprobs: list[Raw] = []  # they go out with the next text
        self._response_id, self._offered, self._stream = response_id, offered, stream
        self._events: list[bytes] = []
        self._sequence_number = 0
        # Of the last item, while it is being written.
        self._open = ""
        self._pieces: list[str] = []
        self._logprobs: list[Raw] = []
        self._raw_input = RawInput()

    def emit(self, kind: str, **fields: object) -> None:
        if self._stream:
            self._events.append(named_event(kind, sequence_number=self._sequence_number, **fields))
            self._sequence_number += 1

    def take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def add(self, event: Event) -> None:
        match event:
            case Text():
                if self._open != "message":
                    self._start("message", role="assistant", content=[])
                self._append(event.text)
            case Thought():
                if self._open != "reasoning":
                    self._start("reasoning", summary=[], content=[])
                self._append(event.text)
            case CallStart():
                self._start_call(event)
            case CallArguments():
                is_raw = self._open == "custom_tool_call"
                self._append(self._raw_input.feed(event.text) if is_raw else event.text)
            case Call():
                if self._open == "custom_tool_call":
                    self._append(self._raw_input.finish(event.arguments))
                self.close(event.complete)

    def close(self, complete: bool) -> None:
        """Ends the item that is being written, if there is one."""
        kind, self._open = self._open, ""
        if not kind:
            return
        item, text = self.items[-1], "".join(self._pieces)
        _, event, key = _ITEMS[kind]
        done: Json = {key: text}
        if kind == "message":
            self._logprobs += self._take_logprobs()
            done["logprobs"] = self._logprobs
        elif kind == "function_call":
            done["name"] = item["name"]
        if event:
            self._emit_in_item(f"{event}.done", **done)
        if "content" in item:
            item["content"] = [part := _part(kind, text, self._logprobs)]
            self._emit_in_item("response.content_part.done", part=part)
        else:
            item[key] = text if event else arguments_object(text)
        item["status"] = "completed" if complete else "incomplete"
        self.emit("response.output_item.done", output_index=len(self.items) - 1, item=item)

    def _start_call(self, call: CallStart) -> None:
        offer = self._offered[call.name]
        kind = _CALL_TYPES[offer.kind]
        if offer.kind == "tool_search":
            self._start(kind, call_id=call.id, execution="client", arguments={})
            return
        fields = {"name": offer.name, _ITEMS[kind][2]: ""}
        if offer.namespace:
            fields["namespace"] = offer.namespace
        self._start(kind, call_id=call.id, **fields)
        self._raw_input = RawInput()

    def _start(self, kind: str, **fields: object) -> None:
        self.close(complete=True)
        index = len(self.items)
        id = item_id(_ITEMS[kind][0], self._response_id, index)
        self.items.append(item := {"id": id, "type": kind, "status": "in_progress", **fields})
        self._open, self._pieces, self._logprobs = kind, [], []
        self.emit("response.output_item.added", output_index=index, item=item)
        if "content" in item:
            self._emit_in_item("response.content_part.added", part=_part(kind, "", []))

    def _append(self, text: str) -> None:
        self._pieces.append(text)
        if text and (event := _ITEMS[self._open][1]):
            fields: Json = {"delta": text}
            if self._open == "message":
                fields["logprobs"] = self._take_logprobs()
                self._logprobs += fields["logprobs"]
            self._emit_in_item(f"{event}.delta", **fields)

    def _take_logprobs(self) -> list[Raw]:
        taken, self.unsent_logprobs = self.unsent_logprobs, []
        return taken

    def _emit_in_item(self, kind: str, **fields: object) -> None:
        item = self.items[-1]
        if "content" in item:
            fields["content_index"] = 0
        self.emit(kind, item_id=item["id"], output_index=len(self.items) - 1, **fields)


def _part(kind: str, text: str, logprobs: list[Raw]) -> Json:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
