"""Scripts for vLLM's offline API, with only the import changed."""

import copy
import dataclasses
import json
import shutil

import numpy as np
import pytest
import torch

from tailrace import TailraceError
from tailrace.cli.peer_flags import engine_options
from tailrace.config import EngineSettings
from tailrace.vllm import (
    LLM,
    EngineArgs,
    FlexibleArgumentParser,
    LoRARequest,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from tests.lora.support import STYLES, save_adapter
from tests.lora.test_server import TEMPLATE, peft_tokens
from tests.support import tiny
from tests.support.offline import reference_logprobs

GREEDY = SamplingParams(temperature=0, max_tokens=6)


@pytest.fixture(scope="module")
def llm(tiny_folder, tmp_path_factory):
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("idiom") / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.5, "top_k": 1}')
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.set_defaults(model=str(folder), chat_template=TEMPLATE)
    line = "--max_model_len 96 --enable-lora --device cpu --logprobs-mode processed_logprobs"
    line += " --max-loras 2 -tp 1 --enable-sleep-mode"
    llm = LLM(**vars(parser.parse_args(line.split())), swap_space=4, disable_log_stats=True)
    yield llm
    llm.close()


def test_outputs_have_vllms_shape(llm, tiny_model):
    params = SamplingParams(
        n=2, temperature=0.8, seed=0, logprobs=2, prompt_logprobs=1, ignore_eos=True
    )
    first, second = llm.generate(["Hello", TokensPrompt(prompt_token_ids=[7, 8, 9])], params)
    assert (first.prompt, second.prompt, second.prompt_token_ids) == ("Hello", None, [7, 8, 9])
    assert [(one.index, one.finish_reason) for one in first.outputs] == [
        (0, "length"),
        (1, "length"),
    ]
    assert first.outputs[0].token_ids != first.outputs[1].token_ids  # no top_k of the checkpoint's
    tokens, entries = second.outputs[1].token_ids, second.outputs[1].logprobs
    raw = reference_logprobs(tiny_model, [7, 8, 9], tokens)
    wanted = (raw[2:, : tiny.VOCAB] / 0.8).log_softmax(1)
    assert len(tokens) == 16
    for token, entry, row in zip(tokens, entries, wanted, strict=True):
        assert list(entry) == list(dict.fromkeys([token, *row.topk(2).indices.tolist()]))
        for one, logprob in entry.items():
            assert logprob.logprob == pytest.approx(row[one].item(), abs=1e-3)
            assert logprob.rank == 1 + (row > row[one]).sum()
    total = sum(entry[token].logprob for token, entry in zip(tokens, entries, strict=True))
    assert second.outputs[1].cumulative_logprob == pytest.approx(total)
    assert second.prompt_logprobs[0] is None
    assert second.prompt_logprobs[2][9].logprob == pytest.approx(raw[1, 9].item(), abs=1e-3)


def test_defaults_and_endings(llm, tiny_model):
    assert llm.get_default_sampling_params() == SamplingParams(temperature=0.5, top_k=1)
    (plain,) = llm.generate("Hello")
    tokens, text = plain.outputs[0].token_ids, plain.outputs[0].text
    assert tokens == peft_tokens(tiny_model, plain.prompt_token_ids, 16)
    assert text == llm.get_tokenizer().decode(tokens, skip_special_tokens=True)
    assert (plain.outputs[0].logprobs, plain.outputs[0].cumulative_logprob) == (None, None)
    each = [
        SamplingParams(temperature=0, stop_token_ids=[tokens[0]]),
        SamplingParams(logit_bias={tiny.EOS: 100}),
        SamplingParams(logit_bias={ord("a"): 100}, stop="aaa"),
        SamplingParams(max_tokens=None, ignore_eos=True),
        SamplingParams(max_tokens=5000, min_tokens=5000, detokenize=False),
    ]
    ends = [out.outputs[0] for out in llm.generate(["Hello"] * 5, each, use_tqdm=False)]
    assert [(end.stop_reason, len(end.token_ids)) for end in ends] == [
        *((tokens[0], 1), (None, 1), ("aaa", 3), (None, 90), (None, 90))
    ]
    assert ends[-1].text == ""
    both = llm.generate({"prompt": "Other", "prompt_token_ids": [7]}, GREEDY)[0]
    assert (both.prompt, both.prompt_token_ids) == ("Other", [7])
    assert llm.generate(np.array([7]), GREEDY)[0].outputs == both.outputs
    best = llm.generate([7, 8], SamplingParams(top_k=1, logprobs=2))[0].outputs[0].logprobs[0]
    assert [each.logprob for each in best.values()] == [0, -9999]


def test_chat_keeps_what_the_model_wrote(llm):
    written = '<think>a</think><tool_call>{"name": "f", "arguments": {}}</tool_call>'
    params = SamplingParams(max_tokens=None, logprobs=1)
    params.structured_outputs = StructuredOutputsParams(choice=[written])
    conversation = [{"role": "user", "content": "Hi"}]
    outputs = llm.chat(conversation, params) + llm.chat([conversation] * 2, params)
    assert [(out.prompt, out.outputs[0].text) for out in outputs] == [("Hi", written)] * 3
    params.structured_outputs = StructuredOutputsParams(json_object=True)
    params.logit_bias = {ord("}"): 100, ord("{"): 100}
    assert json.loads(llm.chat(conversation, params)[0].outputs[0].text) == {}


def test_lora_requests(llm, tiny_model, tmp_path):
    prompt, request = [5, 6, 7], LoRARequest("sql", 1, str(tmp_path))
    for seed in 0, 1:
        adapted = save_adapter(tiny_model, tmp_path, seed, **STYLES[seed])
        outputs = llm.generate([prompt] * 2, GREEDY, lora_request=[request, None])
        wanted = [peft_tokens(model, prompt) for model in (adapted, tiny_model)]
        assert [out.outputs[0].token_ids for out in outputs] == wanted
        request = dataclasses.replace(request, load_inplace=True)


def test_only_the_adapters_used_last_stay_loaded(llm, tiny_model, tmp_path):
    prompt, adapted = [5, 6, 7], save_adapter(tiny_model, tmp_path, **STYLES[0])
    steps = [LoRARequest(f"step{step}", step, str(tmp_path)) for step in range(1, 5)]
    outputs = llm.generate([prompt] * 3, GREEDY, lora_request=steps[:3])  # over --max-loras
    for step in steps[0], steps[3]:
        outputs += llm.generate(prompt, GREEDY, lora_request=step)
    assert [name.split()[0] for name in llm._service.adapters.folders] == ["step1", "step4"]
    outputs += llm.generate(prompt, GREEDY, lora_request=steps[1])
    assert [out.outputs[0].token_ids for out in outputs] == [peft_tokens(adapted, prompt)] * 6


def test_an_adapter_outlasts_new_weights_and_sleep(llm, tiny_model, tiny_folder, tmp_path):
    prompt, request = [5, 6, 7], LoRARequest("kept", 2, str(tmp_path / "adapter"))
    trained = copy.deepcopy(tiny_model)
    trained.model.embed_tokens.weight.data *= -1
    old, new = (
        save_adapter(each, request.lora_path, **STYLES[0]) for each in (tiny_model, trained)
    )
    tiny.edit_json(
        tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(tiny_folder)
    )

    def tokens():
        return llm.generate(prompt, GREEDY, lora_request=request)[0].outputs[0].token_ids

    assert tokens() == peft_tokens(old, prompt)
    llm.update_weights_from_disk(tiny.save(trained, tmp_path / "trained"))
    llm.sleep(level=2)
    llm.wake_up()
    assert llm.reset_prefix_cache()
    assert tokens() == peft_tokens(new, prompt) != peft_tokens(old, prompt)
    assert (
        llm.generate(prompt, SamplingParams(top_k=1, logprobs=0))[0].outputs[0].cumulative_logprob
        == 0
    )
    llm.update_weights_from_disk(tiny_folder)


def test_keywords_become_settings():
    given = {"dtype": torch.half, "quantization": "awq_marlin", "max_model_len": 99}
    given |= {
        "served_model_name": "ab",
        "speculative_config": {"method": "ngram"},
        "revision": None,
    }
    given |= {"distributed_executor_backend": "mp", "enable_sleep_mode": True, "cpu_offload_gb": 0}
    wanted = {"dtype": "float16", "quantize": "awq", "max_model_len": 99, "enable_admin": True}
    wanted |= {"served_model_name": "ab", "speculate": "ngram"}
    assert EngineSettings.from_options(engine_options("a/b", given)) == EngineSettings(**wanted)
    own_layers = {"speculative_config": {"method": "mtp", "model": "a/b"}}
    assert engine_options("a/b", own_layers) == {"speculate": "mtp"}


def test_what_cannot_be_honoured_raises(llm):
    for cause, call in {
        "pipeline": lambda: LLM("a/b", pipeline_parallel_size=2),
        "tokenizer": lambda: LLM("a/b", tokenizer="c/d"),
        "pooler_config": lambda: LLM("a/b", pooler_config={"a": 1}),
        "logits_processors": lambda: SamplingParams(logits_processors=[print]),
        "top_p": lambda: SamplingParams(top_p=2),
        "priority": lambda: llm.generate("a", priority=[1]),
        "multi_modal_data": lambda: llm.generate({"prompt": "a", "multi_modal_data": {}}),
        "2 prompts": lambda: llm.generate(["a", "b"], [GREEDY]),
        "chat_template": lambda: llm.chat([{"role": "user", "content": "a"}], chat_template="b"),
    }.items():
        with pytest.raises((TailraceError, TypeError), match=cause):
            call()
