"""Reads the words after `tailrace serve` as vLLM and TGI would, and gives typer our own flags.

No message quotes a word that is not a flag, since it may be a key.
"""

import contextlib
import difflib
import json
import logging
import os
import re
from collections import deque
from pathlib import Path
from typing import Any

import msgspec
from typer.core import TyperCommand, TyperOption

from .. import logs
from ..errors import StartupError
from .peer_flags import ALIASES, ARITIES, Missing, as_object, translate

log = logging.getLogger(__name__)

_SWITCH, _ONE, _SEVERAL = "", "=", "+"
_MODEL = "--model-id"
Flags = dict[str, Any]  # a switch has a bool, and a flag a string, a list or an object


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [param for param in self.get_params(ctx) if isinstance(param, TyperOption)]
        ctx.obj = line = LaunchLine(options, args)
        return super().parse_args(ctx, line.arguments)

    def invoke(self, ctx: Any) -> Any:
        line: LaunchLine = ctx.obj
        logs.configure(ctx.params["log_format"])
        if line.missing:
            refused = "; ".join(
                f"{', '.join(flags)} ({why})" for why, flags in line.missing.items()
            )
            raise StartupError(f"Tailrace lacks what these flags need: {refused}.")
        if line.ignored:
            log.info("These flags have no effect in Tailrace: %s.", ", ".join(line.ignored))
        os.environ.update(line.variables)
        return super().invoke(ctx)


class LaunchLine:
    def __init__(self, options: list[TyperOption], words: list[str]) -> None:
        self.arguments: list[str] = []
        self.variables: dict[str, str] = {}
        self.ignored: list[str] = []
        self.missing: dict[str, list[str]] = {}  # flags, by the feature that they need

        self._aliases = ALIASES | {name: own.opts[0] for own in options for name in own.opts[1:]}
        self._arities = {"--config": _ONE} | {own.opts[0]: _arity(own) for own in options} | ARITIES
        self._repeatable = {own.opts[0] for own in options if own.multiple}
        self._spellings: dict[str, str] = {}

        flags = self._read_words(deque(words))
        if path := flags.pop("--config", None):
            flags = _merged(self._read_file(Path(path)), flags)
        self._translate(flags)

    def _read_words(self, words: deque[str]) -> Flags:
        flags: Flags = {}
        models, unknown, open_list = [], [], None
        while words:
            word = words.popleft()
            if not word.startswith("-") or word == "--":
                models += [word] if word != "--" else [words.popleft() for _ in list(words)]
                continue
            given, equals, value = re.sub(r"^-O(?=\d)", "-O=", word).partition("=")
            name, keys, on = self._resolve(given)
            if (arity := self._arities.get(name)) is None or (keys and arity != _ONE):
                unknown.append(name)
            elif arity == _SWITCH:
                flags[name] = on == _truth(name, value) if equals else on
            elif not equals and (not words or words[0].startswith("--")):
                raise StartupError(f"{given} needs a value.")
            else:
                values = [value if equals else words.popleft()]
                while arity == _SEVERAL and words and not words[0].startswith("-"):
                    values.append(words.popleft())
                    open_list = name, values[-1]
                self._store(flags, name, keys, values if arity == _SEVERAL else values[0])
        self._refuse_unknown(unknown, "")
        # In `--api-key KEY MODEL`, the last word is no key.
        if open_list and not models and _MODEL not in flags:
            name, last = open_list
            if last in flags[name][1:] and "--config" not in flags and _is_model(last, name):
                flags[name].remove(last)
                models.append(last)
        if len(models) > 1:
            raise StartupError(f"{len(models)} words belong to no flag, and only MODEL may.")
        return {_MODEL: models[0]} | flags if models else flags

    def _read_file(self, path: Path) -> Flags:
        try:
            entries = msgspec.yaml.decode(path.read_bytes(), type=dict[str, Any] | None) or {}
        except OSError as error:
            raise StartupError(f"Cannot read {path} ({error.strerror}).") from None
        except msgspec.DecodeError as error:
            place = "".join(re.findall(r", line \d+", str(error))[-1:])
            raise StartupError(f"{path}{place}: expected YAML that maps flags to values.") from None
        resolved = [(*self._resolve("--" + key), value) for key, value in entries.items()]
        known = self._arities.keys() - {"--config"}
        self._refuse_unknown([name for name, *_ in resolved if name not in known], f" in {path}")
        flags: Flags = {}
        for name, keys, on, value in resolved:
            arity, items = self._arities[name], value if isinstance(value, list) else [value]
            if value in (None, []):
                continue
            if name == "--api-key" and not all(isinstance(item, str) for item in items):
                raise StartupError(f"Put api-key in {path} in quotes, or YAML changes it.")
            if keys or isinstance(value, dict):
                self._store(flags, name, keys, json.dumps(value, default=str))
            elif arity == _SWITCH:
                flags[name] = on == _truth(name, str(value))
            else:
                self._store(
                    flags, name, keys, [*map(str, items)] if arity == _SEVERAL else str(value)
                )
        return flags

    def _resolve(self, given: str) -> tuple[str, list[str], bool]:
        """The flag's usual name, the keys after its dots, and false for a switch's --no- form."""
        head, *keys = given.split(".")
        spelling = head.replace("_", "-")
        name, *keys = *self._aliases.get(spelling, spelling).split("."), *keys
        if self._arities.get(switch := name.replace("--no-", "--", 1)) == _SWITCH:
            self._spellings[switch] = spelling
            return switch, keys, switch == name
        self._spellings[name] = spelling
        return name, keys, True

    def _store(self, flags: Flags, name: str, keys: list[str], value: Any) -> None:
        if keys:
            with contextlib.suppress(ValueError):
                value = json.loads(value)
            for key in reversed(keys):
                value = {key: value}
        elif name in self._repeatable:
            value = flags.get(name, []) + (value if isinstance(value, list) else [value])
        flags |= _merged({name: flags.get(name)}, {name: value})

    def _refuse_unknown(self, names: list[str], place: str) -> None:
        if names:
            alike = difflib.get_close_matches(names[0], self._arities, 1, 0.8)
            hint = f"did you mean {alike[0]}?" if alike else "see tailrace serve --help."
            # A word with one dash is as likely to be a key.
            shown = ", ".join(name if name.startswith("--") else name[:2] for name in names)
            raise StartupError(f"There is no flag {shown}{place}; {hint}")

    def _translate(self, flags: Flags) -> None:
        ranks = flags.get("--tensor-parallel-size", os.environ.get("TAILRACE_TENSOR_PARALLEL_SIZE"))
        already_so = {"--enable-expert-parallel" if ranks in (None, "1") else "--sharded"}
        if flags.get("--enable-admin", os.environ.get("TAILRACE_ENABLE_ADMIN")):
            already_so.add("--enable-sleep-mode")
            with contextlib.suppress(ValueError):
                if as_object(flags.get("--weight-transfer-config")) == {"backend": "nccl"}:
                    already_so.add("--weight-transfer-config")
        if flags.get("--sharded") == "false":  # in TGI it overrides the number
            flags.pop("--tensor-parallel-size", None)
        for name, value in flags.items():
            spelling = self._spellings.get(name, name)
            try:
                ours = {} if name in already_so else translate(name, value, flags.get(_MODEL))
            except Missing as feature:
                self.missing.setdefault(str(feature), []).append(spelling)
                continue
            except (ValueError, TypeError, AttributeError):
                raise StartupError(f"The value of {spelling} is not one that it takes.") from None
            if not ours:
                self.ignored.append(spelling)
            for own, setting in ours.items():
                self._emit(own, setting)

    def _emit(self, name: str, value: Any) -> None:
        if not name.startswith("-"):
            self.variables[name] = str(value)
        elif isinstance(value, bool):
            self.arguments.append(name if value else f"--no-{name[2:]}")
        else:
            for item in value if isinstance(value, list) else [value]:
                self.arguments += [name, json.dumps(item) if isinstance(item, dict) else str(item)]


def _arity(option: TyperOption) -> str:
    return _SWITCH if option.is_flag else _SEVERAL if option.multiple else _ONE


def _truth(name: str, text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise StartupError(f"{name} is a switch: give it true, false or nothing.")
    return text.lower() in ("true", "1")


def _is_model(word: str, after: str) -> bool:
    """A key must not reach the hub and the log as a model's name."""
    if os.path.isdir(word):
        return True
    if after == "--api-key":
        return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", word))
    return not os.environ.keys() & {"TAILRACE_MODEL", "TAILRACE_MODEL_ID"}


def _merged(old: Flags, new: Flags) -> Flags:
    """Dotted keys add to an object, which may have come as JSON."""
    merged = old | new
    for name, value in new.items():
        if isinstance(value, dict) and old.get(name):
            with contextlib.suppress(ValueError):
                merged[name] = _merged(as_object(old[name]), value)
    return merged
