"""Count the chat templates whose tool calls Tailrace reads back.

    python scripts/check_templates.py FOLDER...

Each template in the folders writes an assistant's call. It round-trips if the format that
Tailrace finds for it gives back the same name and arguments, fed one character at a time.
"""

import argparse
import json
from pathlib import Path

import tokenizers

from tailrace.chat.conversation import Conversation, Message, PastCall, Tool
from tailrace.chat.events import Call, Text
from tailrace.chat.formats.known import THINK
from tailrace.chat.formats.parser import Expected
from tailrace.chat.model import ChatModel, chat_model
from tailrace.chat.prompt import render_prompt
from tailrace.config import EngineSettings
from tailrace.errors import TailraceError
from tailrace.text.plain import Spellings
from tailrace.text.tokenizer import Tokenizer

ARGUMENTS = {
    "port": 'Ålesund "havn"',
    "code": "42",
    "days": 3,
    "exact": True,
    "gauges": [{"depth": 1.5, "name": "north"}],
}
TYPES = {"port": "string", "code": "string", "days": "integer", "exact": "boolean"}
PROPERTIES = {name: {"type": TYPES.get(name, "array")} for name in ARGUMENTS}
TIDE = Tool("tide", "Tides in a port", {"type": "object", "properties": PROPERTIES})
QUESTION = Message("user", "When is high tide?")
ANSWER = Message("assistant", calls=[PastCall("call_1", "tide", ARGUMENTS)])


def load(path: Path) -> tuple[ChatModel, Spellings]:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    tokenizer = Tokenizer(backend, {"bos_token": "", "eos_token": ""})
    model = chat_model(tokenizer, EngineSettings(chat_template=str(path)))
    assert model
    return model, Spellings(tokenizer)


def written_call(model: ChatModel, spellings: Spellings) -> str:
    """The assistant's turn, from where it differs from an open one."""
    opened, closed = (
        render_prompt(model, conversation, spellings, 2**20).text.partition(QUESTION.content)[2]
        for conversation in (
            Conversation([QUESTION], [TIDE]),
            Conversation([QUESTION, ANSWER], [TIDE], ending="closed"),
        )
    )
    same = next((at for at in range(len(opened)) if opened[at] != closed[at : at + 1]), len(opened))
    tag = closed.rfind("<", 0, same)
    return closed[tag if tag > closed.rfind(">", 0, same) else same :]


def check(path: Path) -> tuple[bool | None, str]:
    """Whether it round-trips, or None if it writes no calls, and a description."""
    model, spellings = load(path)
    found = model.format
    if not model.template.with_tools.traits.call_form:
        written_call(model, spellings)  # it must still take a conversation with one
        return None, f"writes no calls; is told of {found.calls and found.calls.name}"
    if not found.calls:
        return False, "unknown syntax"
    text = written_call(model, spellings)
    parser = found.parser(Expected([found.thought, THINK], [found.calls], {"tide": TIDE}))
    events = [event for character in text for event in parser.feed(character, False)]
    events += parser.feed("", True)
    calls = [(e.name, json.loads(e.arguments)) for e in events if isinstance(e, Call)]
    rest = "".join(event.text for event in events if isinstance(event, Text))
    return calls == [
        ("tide", ARGUMENTS)
    ], f"{found.calls.name}; the turn's other text: {rest[:60]!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    results = []
    for path in sorted(p for folder in parser.parse_args().folders for p in folder.glob("*.jinja")):
        try:
            result, note = check(path)
        except TailraceError as error:
            result, note = False, str(error)
        results.append(result)
        print(f"{ {True: 'ok', False: 'FAILED', None: '-'}[result]:6} {path.stem}: {note}")
    written = len(results) - results.count(None)
    print(f"{results.count(True)} of the {written} templates that write calls round-trip.")


if __name__ == "__main__":
    main()
