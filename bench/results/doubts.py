"""What makes a run's figures mean less than they seem to."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from bench.load.run import Run
from bench.workload.requests import Request

_MOST_BUSY, _MOST_LATE = 0.85, 0.1
_VARYING = re.compile(r"(?<!HTTP )\b\w*\d\w*")


def warnings(run: Run, requests: list[Request]) -> Iterator[str]:
    if run.interrupted:
        yield (
            f"Interrupted after {len(run.answers)} of {len(requests)} requests. Those in flight "
            "are left out, so throughput and latency read low."
        )
    if run.strains:
        busy, late = map(max, zip(*run.strains, strict=True))
        if busy > _MOST_BUSY or late > _MOST_LATE:
            yield (
                f"The client may be the bottleneck: a process was busy for {busy:.0%} of the run "
                f"and late for {late:.0%}. Raise --num-processes, or give it cores of its own."
            )
    if repeats := len(requests) - len({request.body for request in requests}):
        yield f"{repeats} requests repeat another, which a prefix cache answers faster."

    done = [(answer, requests[answer.index]) for answer in run.answers if not answer.error]
    if uncounted := sum(answer.output_tokens is None for answer, _ in done):
        yield f"{uncounted} answers had no usage. Their text was tokenized to count it."
    for part, advice, pairs in (
        (
            "prompt",
            "Is --tokenizer the server's, with its chat template?",
            [(answer.input_tokens, request.expected_input) for answer, request in done],
        ),
        (
            "output",
            "Does it honour ignore_eos?",
            [(answer.output_tokens, request.expected_output) for answer, request in done],
        ),
    ):
        if off := [pair for pair in pairs if None not in pair and pair[0] != pair[1]]:
            yield (
                f"The server counted other {part} lengths than were asked for in {len(off)} "
                f"requests, such as {off[0][0]} for {off[0][1]}. {advice}"
            )


def failures(run: Run) -> list[dict[str, Any]]:
    """The commonest first. Errors that differ only in ids and numbers are one kind."""
    kinds = defaultdict(list)
    for answer in run.answers:
        if answer.error:
            kinds[_VARYING.sub("", answer.error)].append(answer.error)
    ranked = sorted(kinds.values(), key=len, reverse=True)
    return [{"count": len(errors), "example": errors[0]} for errors in ranked]
