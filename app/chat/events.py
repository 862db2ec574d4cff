"""The parts of a reply, in the order in which the model wrote them.

A call is a `CallStart`, any number of `CallArguments` and a `Call`, with no other event between
them. A reader that does not stream needs only `Thought`, `Text` and `Call`.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class Thought:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int  # among the reply's calls
    id: str
    name: str


@dataclass(slots=True)
class CallArguments:
    index: int
    text: str  # the next piece of a JSON object


@dataclass(slots=True)
class Call:
    id: str
    name: str
    arguments: str  # all of the pieces
    complete: bool  # false if the reply was cut off inside them


Event = Thought | Text | CallStart | CallArguments | Call
