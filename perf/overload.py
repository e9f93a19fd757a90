"""What overload and a stalled client cost the others: python -m perf.overload"""

import tempfile
from itertools import repeat
from pathlib import Path
from time import sleep

import numpy as np

from harness.models.text import save_servable
from harness.serving.load import Outcome, completion, in_background
from harness.serving.server import Server

SLOTS, QUEUE, SECONDS = 16, 16, 20
BODY = completion([5] * 32, 200)


def report(label: str, outcomes: list[Outcome]) -> None:
    answered = [one for one in outcomes if one.status == 200 and not one.error]
    refused = [one.ended - one.began for one in outcomes if one.status == 429]
    pace = np.median([(one.ended - one.first_at) / one.tokens for one in answered])
    first = np.median([one.first_at - one.began for one in answered])
    failed = len(outcomes) - len(answered) - len(refused)
    line = f"{label}: {len(answered)} answered, {pace * 1e3:.2f} ms a token, first in {first:.2f} s"
    if refused:
        line += f"; {len(refused)} refused in {np.median(refused) * 1e3:.0f} ms"
    print(f"{line}; {failed} failed")


def measure(server: Server, users: int) -> list[Outcome]:
    # A refused user waits as long as Retry-After says.
    with in_background(server.url, repeat(BODY), users, refused_wait_s=1) as outcomes:
        sleep(SECONDS)
    return outcomes


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Server(show_log=False) as server:
        model = save_servable(Path(folder)).name
        server.serve_run(model=model, max_num_seqs=SLOTS, max_queue_length=QUEUE, engine_threads=1)
        report("at capacity", measure(server, SLOTS + QUEUE))
        report("ten times capacity", measure(server, 10 * (SLOTS + QUEUE)))

        neighbour = completion([5], 16000, n=4, temperature=1)
        with in_background(server.url, [neighbour | {"hang_up_after": 40000}], users=1):
            report("beside a client that reads", measure(server, 4))
        stalled = server.begin(neighbour)
        report("beside one that does not", measure(server, 4))
        stalled.close()


if __name__ == "__main__":
    main()
