"""Imports point one way, and the front process's half never reaches the workers'."""

import ast
from pathlib import Path

import pytest

APP = Path(__file__).parents[1] / "app"
COMMON = {"config", "errors", "logs", "protocol"}
MAY_IMPORT = {
    "ray_serve": {"api", "chat", "generation"},
    "api": {"chat", "engine", "generation", "scheduler", "text"},
    "chat": {"generation", "media", "text", "vision"},
    "media": set(),
    "generation": {"engine", "kv_cache", "loading", "progress", "scheduler", "text", "vision"},
    "vision": {"loading"},
    "text": {"loading"},
    "engine": {"kv_cache", "loading", "scheduler"},
    "scheduler": {"kv_cache"},
    "kv_cache": set(),
    "quantizer": {
        *("chat", "kv_cache", "loading", "models", "ops"),
        *("progress", "sharding", "text", "worker"),
    },
    "worker": {"kv_cache", "loading", "models", "ops", "sharding", "vision"},
    "models": {"loading", "ops", "sharding", "vision"},
    "loading": {"ops", "sharding"},
    "ops": {"sharding"},
    "sharding": set(),
}
FRONT = (
    "ray_serve",
    "api",
    "chat",
    "media",
    "generation",
    "text",
    "engine",
    "scheduler",
    "kv_cache",
    "vision",
)


def imports(path):
    """The top-level names that a file imports: ours without the package, others' with a dot."""
    package = path.relative_to(APP).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ("." + alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield "." + node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1]
            names = [node.module] if node.module else [alias.name for alias in node.names]
            yield from ((*base, *name.split("."))[0] for name in names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports(part):
    files = [*APP.glob(f"{part}.py"), *APP.glob(f"{part}/**/*.py")]
    assert files
    for path in files:
        names = set(imports(path))
        ours = {name for name in names if not name.startswith(".")}
        assert ours <= MAY_IMPORT[part] | COMMON | {part}, path
        if part in FRONT:
            assert not names & {".torch", ".transformers"}, path
