"""Requests with images and an adapter, for the fixture `ray_model`."""

from tests.images.support import part, user
from tests.vision.support import picture


def with_images_and_adapter(http):
    def logprobs(model, seed):
        body = {"model": model, "messages": [user(part(picture(seed)), "What is it?")]}
        body |= {"seed": 1, "max_tokens": 8, "logprobs": True}
        reply = http.post("/v1/chat/completions", json=body)
        assert reply.status_code == 200, reply.text
        return [each["logprob"] for each in reply.json()["choices"][0]["logprobs"]["content"]]

    answers = [logprobs(model, seed) for model in (None, "tuned") for seed in range(2)]
    assert len({answer[0] for answer in answers}) == len(answers)
    return answers
