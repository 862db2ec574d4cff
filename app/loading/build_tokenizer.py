"""A script: has transformers build a tokenizer, and writes what the front process needs of it.

Arguments: the folder, the model's hub id, the file to write, and `trusted` to run remote code.
"""

import gc
import json
import os
import sys
from pathlib import Path
from typing import Any


def _load(folder: Path, name: str, trusted: bool) -> tuple[Any, str]:
    """The tokenizer, and a warning if it is not of the class that the checkpoint names."""
    from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    except Exception:  # the workers report what is wrong with it
        config = PreTrainedConfig.from_pretrained(folder)
    config.name_or_path = name  # transformers corrects some models' tokenizer class by their id
    saved = folder / "tokenizer.json"
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusted)
        if not isinstance(tokenizer, TokenizersBackend):
            raise TypeError(f"{type(tokenizer).__name__} runs only in Python")
        if saved.exists() and _misreads(tokenizer, saved):
            raise TypeError(f"{type(tokenizer).__name__} is not for a byte-level vocabulary")
    except Exception as error:  # such as remote code that is not trusted
        if not saved.exists():
            raise
        cause = str(error).partition("\n")[0].replace(f" {folder}", "").rstrip(". ")
        warning = f"Using tokenizer.json without the checkpoint's tokenizer class: {cause}."
        return TokenizersBackend.from_pretrained(folder), warning
    return tokenizer, ""


def _misreads(tokenizer: Any, saved: Path) -> bool:
    """DeepSeek names Llama 2's class for a byte-level vocabulary, and that drops every space."""
    if "ByteLevel" in repr(tokenizer.backend_tokenizer.decoder):
        return False
    return bool((json.loads(saved.read_bytes()).get("decoder") or {}).get("type") == "ByteLevel")


def _size(tokenizer: Any, folder: Path) -> int:
    """Without the tokens that a class appends by default, which the model has never seen."""
    backend = tokenizer.backend_tokenizer
    ids = set(backend.get_vocab().values())
    if (folder / "tokenizer.json").exists():
        files = "".join(path.read_text("utf-8", "replace") for path in folder.glob("*token*.json"))
        for token_id, token in sorted(backend.get_added_tokens_decoder().items(), reverse=True):
            if any(json.dumps(token.content, ensure_ascii=a) in files for a in (False, True)):
                break
            ids.discard(token_id)
    return int(max(ids)) + 1


def main(folder: str, name: str, output: str, trust: str) -> None:
    gc.disable()
    # Importing torch takes seconds, and mistral_common's tokenizers run only in Python.
    unwanted = ["mistral_common"] if trust == "trusted" else ["mistral_common", "torch"]
    sys.modules.update(dict.fromkeys(unwanted))  # type: ignore[arg-type]
    tokenizer, warning = _load(Path(folder), name, trust == "trusted")
    built = {
        "backend": tokenizer.backend_tokenizer.to_str(),
        "size": _size(tokenizer, Path(folder)),
        "special_tokens": tokenizer.special_tokens_map,
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "truncation_side": tokenizer.truncation_side,
        "gives_token_types": "token_type_ids" in tokenizer.model_input_names,
        "warning": warning,
    }
    Path(output).write_text(json.dumps(built))
    os._exit(0)  # freeing it all takes a while


if __name__ == "__main__":
    main(*sys.argv[1:])
