"""What one team's flood costs another, and how floods share a server: python -m perf.teams

Its engines sleep to keep a GPU's pace, so that a few cores can run two of them and the clients.
"""

import random
import sys
import tempfile
import time
from itertools import count
from pathlib import Path

import numpy as np

from harness.models.text import save_servable
from harness.serving import paced
from harness.serving.load import Outcome, completion, in_background
from harness.serving.server import Server, write_keys

SLOTS, STEP_S, PROMPT_TOKEN_S, SECONDS = 16, 0.02, 0.0001, 12


def bodies(team: str):
    rng = random.Random()
    for _ in count():
        prompt = rng.choices(range(5, 500), k=64)
        yield completion(prompt, rng.randint(24, 72), api_key=f"{team}-secret")


def light_p95_ms(server: Server) -> float:
    with in_background(server.url, bodies("light"), users=2, pause_s=0.03) as outcomes:
        time.sleep(SECONDS)
    assert all(one.status == 200 and not one.error for one in outcomes)
    return 1e3 * np.percentile([one.first_at - one.began for one in outcomes], 95)


def tokens_since(outcomes: list[Outcome], began: float) -> int:
    return sum(one.tokens for one in outcomes if one.ended and one.ended > began)


def main(engines: int) -> None:
    users = 10 * SLOTS * engines
    with tempfile.TemporaryDirectory() as folder, Server(False, "light-secret") as server:
        keys = write_keys(Path(folder, "keys"), light={}, heavy={"weight": 3}, other={})
        server.run_in_every_process(paced)
        paced.set_shortest_step(server, STEP_S, PROMPT_TOKEN_S)
        server.serve_run(
            model=save_servable(Path(folder)).name,
            keys_file=str(keys),
            max_num_seqs=SLOTS,
            max_queue_length=4 * SLOTS,
            ingress_replicas=2,
            engine_replicas=engines,
            engine_cpus=0.25,
            engine_threads=1,
        )
        print(f"{engines} engines. The light team's p95 first token, in ms:")
        for _ in range(3):
            alone = light_p95_ms(server)
            with in_background(server.url, bodies("heavy"), users, refused_wait_s=1) as heavy:
                time.sleep(3)
                beside = light_p95_ms(server)
                with in_background(server.url, bodies("other"), users, refused_wait_s=1) as other:
                    time.sleep(6)
                    began = time.monotonic()
                    time.sleep(SECONDS)
                    ratio = tokens_since(heavy, began) / tokens_since(other, began)
            print(f"{alone:.0f} alone, {beside:.0f} beside a flood. 3 to 1 get {ratio:.2f} to 1")


if __name__ == "__main__":
    for engines in map(int, sys.argv[1:] or "12"):
        main(engines)
