"""Typed access to config.json, with errors that name the key."""

from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

from ..errors import StartupError

T = TypeVar("T", int, float, bool, str)


class ModelConfig:
    """Each getter takes a key's spellings, newest first. `null` counts as absent."""

    def __init__(self, values: dict[str, Any], tensor_names: Collection[str] = ()) -> None:
        self.values, self.tensor_names = values, tensor_names

    def with_defaults(self, defaults: dict[str, Any]) -> "ModelConfig":
        """For keys that are missing altogether; an explicit `null` stays."""
        return ModelConfig(defaults | self.values, self.tensor_names)

    def size(self, *keys: str, default: int | None = None) -> int:
        value = self._get(int, keys, default)
        if value < 1:
            self.refuse(keys[0], value)
        return value

    def number(self, *keys: str, default: float | None = None) -> float:
        return self._get(float, keys, default)

    def flag(self, *keys: str, default: bool = False) -> bool:
        return self._get(bool, keys, default)

    def text(self, *keys: str, default: str | None = None) -> str:
        return self._get(str, keys, default)

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def forbid(self, *keys: str) -> None:
        """Refuse options that would change the model's output if they were ignored."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, self.values[key])

    def refuse(self, key: str, value: object) -> NoReturn:
        raise StartupError(f"config.json sets {key} to {value!r}, which Tailrace does not support.")

    def _get(self, kind: type[T], keys: tuple[str, ...], default: T | None) -> T:
        for key in filter(self.has, keys):
            value = self.values[key]
            if type(value) not in (kind, int if kind is not str else str):
                self.refuse(key, value)
            return kind(value)
        if default is None:
            raise StartupError(f"config.json lacks {keys[0]}.")
        return default
