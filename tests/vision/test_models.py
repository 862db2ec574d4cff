"""Images through the real engine, against transformers and against the same request undisturbed."""

import itertools
import random
import shutil
import subprocess
import sys
from functools import partial

import peft
import pytest
import torch

from tailrace.errors import RequestError, StartupError
from tailrace.protocol import Sampling
from tailrace.scheduler import scheduler
from tailrace.scheduler.sequence import Sequence
from tailrace.vision.families import read_processor
from tailrace.worker import image_encoder
from tests.support import tiny
from tests.support.offline import Offline
from tests.support.variants import edit_tensors
from tests.vision.support import TOWER, picture, save_checkpoint

TEXT = "Look at this one, and tell me: {} and then {}, what differs between the two of them?"
IMAGES = [picture(0), picture(1, (30, 90))]
SMALL = {"kv_cache_tokens": 4096, "max_num_seqs": 8}


def errors(saved, text, images, prompt, output):
    wanted = saved.logprobs(text, images, output.tokens)
    tokens = torch.tensor((prompt + output.tokens)[1:])
    got = torch.tensor([entry.chosen for entry in output.prompt_logprobs + output.logprobs])
    return (got - wanted.gather(1, tokens[:, None])[:, 0]).abs()


def count_encodings(engine):
    tower, calls = engine.runner.images.encoder.tower, []
    encode = tower._encode
    tower._encode = lambda image: calls.append(image) or encode(image)
    return calls


def test_logprobs_match_transformers(saved):
    request = saved.request(TEXT, IMAGES)
    assert request[0] == saved.inputs(TEXT, IMAGES)["input_ids"][0].tolist()
    (output,) = Offline(saved.folder, **SMALL).run_each([request], 12, score=True)
    assert errors(saved, TEXT, IMAGES, request[0], output).max() < 3e-4


def test_any_size_gets_the_placeholders_and_pixels_of_transformers(saved):
    draw, tower = random.Random(0), Offline(saved.folder, **SMALL).runner.images.encoder
    sizes = [(1, 9), (64, 64), (20, 12), (300, 7), (5, 200)]
    if saved.model.config.model_type == "gemma4":  # less than a token high, which Pixtral refuses
        sizes += [(400, 5), (5, 400)]
    for size in sizes + [(draw.randint(4, 150), draw.randint(4, 150)) for _ in range(12)]:
        image = picture(2, size)
        (ids, own), inputs = saved.request("{}", [image]), saved.inputs("{}", [image])
        assert ids == inputs.pop("input_ids")[0].tolist(), size
        inputs = {key: inputs[key] for key in inputs if key.startswith(("pixel", "image"))}
        with torch.no_grad():
            wanted = saved.model.model.get_image_features(**inputs).pooler_output
            got = torch.cat(list(map(tower, own["images"])))[:, : tower.tower.width]
        torch.testing.assert_close(got, torch.cat(list(wanted)), atol=2e-4, rtol=1e-4)


def test_the_same_bits_in_a_crowd_in_chunks_and_after_preemption(saved):
    requests = [
        saved.request(TEXT, [picture(n), picture(9, (20 + 9 * n, 50))], temperature=1.0)
        for n in range(4)
    ]
    requests.append(saved.request("Only text. " * 5, []))
    engine = Offline(saved.folder, **SMALL)
    alone = [engine.reset().run_each([request], 40)[0] for request in requests]
    assert len({output.logprobs[0].chosen for output in alone}) == len(alone)
    assert engine.reset().run_each(requests * 2, 40) == alone * 2
    assert (
        engine.reset(budget=71 if requests[0][1]["images"][0].bidirectional else 23).run_each(
            requests, 40
        )
        == alone
    )

    schedule, steps = engine.reset(budget=75).scheduler.schedule, iter(range(10**6))

    def preempt_and_schedule():
        if next(steps) in (2, 5, 11, 30) and engine.scheduler.running:
            engine.scheduler._requeue_last()
        return schedule()

    engine.scheduler.schedule = preempt_and_schedule
    assert engine.run_each(requests, 40) == alone


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("steps", [1, 12])
def test_new_workers_carry_on_with_the_same_bits(checkpoints, name, steps):
    saved = checkpoints(name)
    prompt, own = saved.request(TEXT, IMAGES)
    (wanted,) = Offline(saved.folder, **SMALL).run_each([(prompt, own)], 30)
    seq, logprobs = Sequence(prompt, 30, Sampling(logprobs=2), images=own["images"]), []
    first, second = Offline(saved.folder, **SMALL).reset(budget=70), Offline(saved.folder, **SMALL)
    first.scheduler.add(seq)
    with torch.inference_mode():
        for number in itertools.count():
            if number == steps:
                first.scheduler.schedule()  # which is lost
                first.scheduler.start_over()
            if not (step := first.scheduler.schedule()):
                break
            runner = (first if number < steps else second).runner
            result = runner.sample(runner.forward(step.plan), {})()
            logprobs += (entry for _, _, entry, _ in first.scheduler.update(result))
    assert logprobs == wanted.logprobs


def test_a_bidirectional_image_needs_room_in_one_step(checkpoints):
    saved = checkpoints("gemma3")
    engine = Offline(saved.folder, max_num_batched_tokens=24, **SMALL)
    assert "--max-num-batched-tokens of at least 25" in engine.ready.image_refusal
    requests = [saved.request("Text. " * n, []) for n in (1, 2)] + [saved.request(TEXT, IMAGES)] * 2
    engine = Offline(saved.folder, max_num_batched_tokens=25, **SMALL)
    assert engine.run_each(requests, 20) == Offline(saved.folder, **SMALL).run_each(requests, 20)


def test_a_later_turn_neither_encodes_nor_prefills_an_earlier_image(saved):
    engine, text = Offline(saved.folder, **SMALL), "A system prompt, " * 5 + "{} What do you see?"
    encodings, first = count_encodings(engine), saved.request(text, IMAGES[:1])
    engine.run_each([first], 20)
    assert len(encodings) == len(first[1]["images"])
    later = saved.request(text + " And here? {}", IMAGES)
    (warm,) = engine.run_each([later], 8)
    assert len(encodings) == len(later[1]["images"])
    assert warm.cached_tokens >= len(first[0]) - 40  # a recurrent state's snapshot lies earlier
    assert [warm] == engine.reset().run_each([later], 8)


def test_images_that_differ_in_one_pixel_share_only_the_text_before_them(saved):
    other, text = IMAGES[0].copy(), "A system prompt, " * 5 + "{} What do you see?" + " Well?" * 9
    other.putpixel((3, 3), tuple(255 - value for value in other.getpixel((3, 3))))
    first, second = (saved.request(text, [image]) for image in (IMAGES[0], other))
    assert first[0] == second[0]
    engine = Offline(saved.folder, **SMALL)
    outputs = engine.run_each([first], 4) + engine.run_each([second], 4)
    assert outputs[0] != outputs[1]
    assert outputs[1].cached_tokens <= second[1]["images"][0].start
    assert outputs[1].cached_tokens or engine.ready.cache_groups[-1].kind == "state"
    assert engine.reset().run_each([first, second], 4) == outputs


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_vl", "gemma4"])
def test_drafts_change_nothing(checkpoints, name):
    saved = checkpoints(name)
    requests = [saved.request(TEXT, IMAGES, logit_bias={65: 6.0, 66: 6.0})]
    plain = Offline(saved.folder, **SMALL).run_each(requests, 60)
    for speculate in "ngram", str(saved.folder):
        engine = Offline(saved.folder, speculate=speculate, **SMALL)
        assert engine.run_each(requests, 60) == plain


@pytest.mark.parametrize("name", ["qwen3_5", "mistral3", "gemma3"])
def test_an_image_that_waits_for_the_next_step_changes_nothing(checkpoints, name, monkeypatch):
    saved = checkpoints(name)
    texts = TEXT, "{}{}", "{}{}"
    requests = [saved.request(t, [picture(n), picture(n + 5)]) for n, t in enumerate(texts)]
    requests += [saved.request("{}", [picture(n)]) for n in (8, 9)]
    engine = Offline(saved.folder, speculate=str(saved.folder), **SMALL)
    wanted = engine.run_each(requests * 2, 8)
    monkeypatch.setattr(scheduler, "MAX_STEP_PIXEL_BYTES", 0)
    monkeypatch.setattr(image_encoder, "_KEPT_BYTES", 0)
    engine.runner.images.encoder.forget()
    assert engine.reset().run_each(requests * 2, 8) == wanted
    assert engine.reset(budget=29).run_each(requests * 2, 8) == wanted


def _score(request, engine):
    return engine.run_each([request], 8, score=True)[0]


def test_two_ranks(checkpoints, pool):
    saved = checkpoints("qwen3_vl")
    request = saved.request(TEXT, IMAGES)
    first, second = pool.run(2, partial(_score, request), saved.folder, **SMALL)
    assert first == second
    assert errors(saved, TEXT, IMAGES, request[0], first).max() < 3e-4


def test_placeholders_must_match_the_images(checkpoints):
    saved = checkpoints("mistral3")
    processor, (ids, _) = read_processor(saved.folder), saved.request("{}", IMAGES[:1])
    prepared = [processor.prepare(IMAGES[0])]
    for wrong in ids[5:], ids + ids[1:2], [*ids[:3], 65, *ids[3:]]:
        with pytest.raises(RequestError, match="placeholders do not match"):
            processor.place(wrong, prepared)
    with pytest.raises(RequestError, match="900 x 1 pixels is too narrow"):
        processor.prepare(picture(0, (900, 1)))


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("preprocessor_config.json", {"do_resize": False}, "do_resize"),
        ("preprocessor_config.json", {"image_processor_type": "Other"}, "'Other'"),
        ("processor_config.json", {"image_seq_len": 9}, "a tile's tokens 9"),
        ("config.json", {"scale_factor": "two"}, "scale_factor to 'two'"),
        ("config.json", {"vision_config": TOWER | {"num_hidden_layers": 1}}, "more than"),
        ("config.json", {"vision_config": TOWER | {"model_type": "clip"}}, "'clip'"),
        (None, None, "lacks the tensor connector"),
    ],
)
def test_an_unusable_tower_leaves_the_text(checkpoints, tmp_path, file, change, cause):
    saved = checkpoints("idefics3")
    folder = shutil.copytree(saved.folder, tmp_path / "copy")
    if file:
        tiny.edit_json(folder / file, **change)
    else:
        edit_tensors(folder, lambda all: {n: t for n, t in all.items() if "connector" not in n})
    engine = Offline(folder, **SMALL)
    assert cause in engine.ready.image_refusal
    assert engine.run([[1, 2, 3]], 4) == Offline(saved.folder, **SMALL).run([[1, 2, 3]], 4)


def test_a_tower_loads_without_transformers(checkpoints):
    code = "import sys; from tests.support.offline import Offline; r = Offline(sys.argv[1]).ready"
    code += "; print(repr(r.image_refusal), 'transformers' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, checkpoints("qwen3_5").folder])
    assert printed == b"'' False\n"


def test_language_model_only_loads_no_tower(saved):
    whole, text = (Offline(saved.folder, language_model_only=b, **SMALL) for b in (False, True))
    assert not whole.ready.image_refusal
    assert "--language-model-only" in text.ready.image_refusal
    assert text.ready.weight_bytes < whole.ready.weight_bytes
    assert text.run([[1, 2, 3]], 8) == whole.run([[1, 2, 3]], 8)


@pytest.mark.parametrize("trains_tower", [False, True])
def test_an_adapter_is_applied_unless_it_changes_the_tower(tmp_path, trains_tower):
    saved, adapter = save_checkpoint("idefics3", tmp_path / "base"), tmp_path / "adapter"
    saved.model = peft.get_peft_model(saved.model, peft.LoraConfig(target_modules=["q_proj"]))
    for name, parameter in saved.model.named_parameters():
        if "lora_B" in name and (trains_tower or "text_model" in name):
            parameter.data.normal_(0, 0.3)
    saved.model.save_pretrained(adapter)
    if trains_tower:
        with pytest.raises(StartupError, match=r"vision_model.*changes the vision tower"):
            Offline(saved.folder, adapters=[adapter], **SMALL)
        Offline(saved.folder, adapters=[adapter], language_model_only=True, **SMALL)
    else:
        request = saved.request(TEXT, IMAGES, adapter=0)
        output = _score(request, Offline(saved.folder, adapters=[adapter], **SMALL))
        assert errors(saved, TEXT, IMAGES, request[0], output).max() < 3e-4
