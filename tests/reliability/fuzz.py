"""Sends the server at the given URL what its OpenAPI document suggests. Prints paths and statuses.

It is a program because what Hypothesis draws depends on the hash seed, and on the constants of
whichever of our modules have been imported.
"""

import random
import sys

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
SOUND = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": CHAT,
    "/v1/responses": {"input": "a"},
    "/v1/responses/input_tokens": {"input": "a"},
    "/v1/messages": CHAT,
    "/v1/messages/count_tokens": CHAT,
    "/tokenize": {"prompt": "a"},
} | {path: {"inputs": "a"} for path in ("/", "/generate", "/generate_stream")}


def send(case):
    response = case.call_and_validate(checks=[schemathesis.checks.not_a_server_error], timeout=120)
    print(case.path, response.status_code)


def fuzz(cases, rng):
    @settings(
        max_examples=10,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
        derandomize=True,
        deadline=None,
        database=None,
    )
    @given(cases)
    def run(case):
        send(case)
        # Among many odd fields one is always refused, so more requests keep only a few.
        if isinstance(drawn := case.body, dict) and drawn:
            for count in (1, 1, 3):
                case.body = SOUND.get(case.path, {}) | dict(rng.choices([*drawn.items()], k=count))
                send(case)

    run()


if __name__ == "__main__":
    modes, rng = list(schemathesis.GenerationMode), random.Random(0)
    for found in schemathesis.openapi.from_url(f"{sys.argv[1]}/openapi.json").get_all_operations():
        operation = found.ok()
        for mode in modes if operation.body else [schemathesis.GenerationMode.POSITIVE]:
            fuzz(operation.as_strategy(generation_mode=mode), rng)
