"""Typed access to config.json, with errors that name the key."""

from collections.abc import Collection
from typing import Any, NoReturn, TypeVar

from ..errors import StartupError

T = TypeVar("T", int, float, bool, str)


class ModelConfig:
    """Each getter takes a key's spellings, newest first. `null` counts as absent."""

    def __init__(
        self,
        values: dict[str, Any],
        tensor_names: Collection[str] = (),
        source: str = "config.json",
    ) -> None:
        self.values, self.tensor_names, self._source = values, tensor_names, source

    def with_defaults(self, defaults: dict[str, Any]) -> "ModelConfig":
        """For keys that are missing altogether; an explicit `null` stays."""
        return ModelConfig(defaults | self.values, self.tensor_names, self._source)

    def with_values(self, values: dict[str, Any]) -> "ModelConfig":
        return ModelConfig(self.values | values, self.tensor_names, self._source)

    def section(self, key: str) -> "ModelConfig":
        """A nested object, which is empty if it is absent."""
        values = self.values.get(key) or {}
        if not isinstance(values, dict):
            self.refuse(key, values)
        return ModelConfig(values, self.tensor_names, f"{key} in {self._source}")

    def text_config(self) -> "ModelConfig":
        """A model with towers nests the language model's settings."""
        return self.section("text_config") if self.has("text_config") else self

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

    def has_module(self, name: str) -> bool:
        return any(f".{name}." in tensor for tensor in self.tensor_names)

    def forbid(self, *keys: str) -> None:
        """Refuse options that would change the model's output if they were ignored."""
        for key in keys:
            if self.values.get(key):
                self.refuse(key, self.values[key])

    def refuse(self, key: str, value: object, cure: str = "") -> NoReturn:
        problem = f"{self._source} sets {key} to {value!r}, which Tailrace does not support"
        raise StartupError(f"{problem}; {cure}." if cure else f"{problem}.")

    def _get(self, kind: type[T], keys: tuple[str, ...], default: T | None) -> T:
        for key in filter(self.has, keys):
            value = self.values[key]
            if type(value) not in (kind, int if kind is not str else str):
                self.refuse(key, value)
            return kind(value)
        if default is None:
            raise StartupError(f"{self._source} lacks {keys[0]}.")
        return default
