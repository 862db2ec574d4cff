"""One run of a batch: the lines that no earlier run has answered."""

import sys
from pathlib import Path

from ...api.http.body import Json
from ...api.openai import offline
from ...api.retrieval import offline as retrieval
from ...api.retrieval.schemas import PoolingRequest
from ...config import EngineSettings
from ...errors import TailraceError
from ...generation.service import Service
from ...progress import ProgressDisplay
from ..foreground import run_with_model
from .input_file import read_input
from .job import Job
from .lines import classify
from .output import open_output


def answer_file(
    model: str,
    settings: EngineSettings,
    source: Path,
    target: Path | None,
    defaults: Json,
    *,
    overwrite: bool,
    only_openai: bool = False,
) -> None:
    """`defaults` are the fields of a line that does not set them."""
    requests = read_input(source)
    total, failures = len(requests.lines), 0

    async def answer_all(service: Service) -> None:
        lines, done = classify(requests.lines, only_openai), total - len(unanswered)
        output.begin()

        async def answer(number: int) -> None:
            nonlocal done, failures
            result: Json | TailraceError
            try:
                body = lines[number].request(defaults)
                if isinstance(body, PoolingRequest):
                    result = await retrieval.answer(service, body)
                else:
                    result = await offline.answer(service, body)
            except TailraceError as error:
                if service.engine.failure:
                    raise
                print(f"Line {number}: {error}", file=sys.stderr)
                result, failures = error, failures + 1
            output.write(number, lines[number].output(job, result))
            done += 1
            display.show("Generating", done, total)

        with ProgressDisplay() as display:
            await offline.for_each(service, unanswered, answer)

    with open_output(target, requests, overwrite) as output:
        job = Job.of(requests.lines, model, settings, defaults)
        unanswered = output.unanswered(job)
        if kept := total - len(unanswered):
            print(f"Resuming: {kept} of {total} lines are already answered.", file=sys.stderr)
        if unanswered:
            run_with_model(model, settings, answer_all)
        else:
            output.begin()  # the last run may have been killed before it put them in order
    if failures:
        raise TailraceError(f"{failures} of {total} lines failed; the others were answered.")
