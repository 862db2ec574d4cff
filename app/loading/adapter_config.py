"""What PEFT's adapter_config.json says. The front process reads it too, to refuse early."""

import math
import re
from pathlib import Path
from typing import Any

from .files import ADAPTER_FILE, read_json
from .model_config import ModelConfig

_UNSUPPORTED = (
    *("alora_invocation_tokens", "ensure_weight_tying", "layer_replication", "lora_bias"),
    *("modules_to_save", "target_parameters", "trainable_token_indices"),
)
# PEFT switches on each variant of LoRA, such as DoRA, with a key of one of these forms.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_PLAIN_VARIANTS = (
    *("use_rslora", "runtime_config"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),  # see below
)
# The other ways to start training, such as PiSSA, change the base model's weights too.
_PLAIN_STARTS = True, False, "eva", "gaussian", "mica", "orthogonal"
_MERGE = "merge the adapter into its base model"


class AdapterConfig:
    def __init__(self, folder: Path) -> None:
        values = read_json(folder / ADAPTER_FILE)
        self._config = config = ModelConfig(values, source=ADAPTER_FILE)
        if (kind := config.text("peft_type", default="LORA")) != "LORA":
            config.refuse("peft_type", kind, _MERGE)
        task = config.text("task_type", default="CAUSAL_LM")
        if task not in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):
            config.refuse("task_type", task, _MERGE)
        for key, value in values.items():
            is_variant = _VARIANT.fullmatch(key) and key not in _PLAIN_VARIANTS
            if value and (is_variant or key in _UNSUPPORTED):
                config.refuse(key, value, _MERGE)
        if (start := values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            cure = "have PEFT save it as plain LoRA (path_initial_model_for_weight_conversion)"
            config.refuse("init_lora_weights", start, cure)
        self.base = config.text("base_model_name_or_path", default="")
        self.revision = config.text("revision", default="") or None
        self._rank, self._alpha = (
            config.size("r", default=8),
            config.number("lora_alpha", default=8),
        )
        self._ranks, self._alphas = self._patterns("rank_pattern"), self._patterns("alpha_pattern")
        self.max_rank = int(max([self._rank, *(rank for _, rank in self._ranks)]))
        self._stabilized = config.flag("use_rslora")

    def rank(self, module: str) -> float:
        return _first_match(self._ranks, module, self._rank)

    def scale(self, module: str) -> float:
        alpha, rank = _first_match(self._alphas, module, self._alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self._stabilized else rank)

    def surely_targets(self, module: str) -> bool:
        """Whether PEFT would have adapted it, had the adapter's base had such a module."""
        values = self._config.values
        targets, layers = values.get("target_modules"), values.get("layers_to_transform")
        if (
            not isinstance(targets, list)
            or values.get("exclude_modules")
            or layers not in (None, [])
        ):
            return False
        return any(module.endswith(f".{target}") for target in targets)

    def _patterns(self, key: str) -> list[tuple[re.Pattern[str], float]]:
        section = self._config.section(key)
        read: Any = section.size if key == "rank_pattern" else section.number
        try:
            return [(re.compile(rf"(.*\.)?({end})$"), read(end)) for end in section.values]
        except re.error:
            self._config.refuse(key, section.values)


def _first_match(
    patterns: list[tuple[re.Pattern[str], float]], module: str, default: float
) -> float:
    return next((value for pattern, value in patterns if pattern.match(module)), default)
