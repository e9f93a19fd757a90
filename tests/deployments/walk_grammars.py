"""Takes random tokens through each grammar on standard input, on an engine's own threads."""

import pickle
import random
import sys
import threading
import time
import zlib

import numpy as np

from engine.constraints.lanes import ENGINE_STACK_BYTES, stacks_of
from engine.constraints.states import Grammars, Move
from engine.messages import Generate


def walk_all():
    packed_tokens, samplings = pickle.load(sys.stdin.buffer)
    grammars, rng = Grammars(pickle.loads(zlib.decompress(packed_tokens))), random.Random(0)
    for sampling in samplings:
        message = Generate(first_id=0, n=1, prompt=np.zeros(1), sampling=sampling, destination=0)
        [state], enough_at = grammars.begin(message).values(), time.monotonic() + 0.3
        for _ in range(64):
            while not state.ready:
                grammars.collect(idle=True)
            if state.failed or not state.allows_a_token or time.monotonic() > enough_at:
                break
            allowed = np.flatnonzero(
                np.unpackbits(state.masks[0].view(np.uint8), bitorder="little")
            )
            grammars.advance([Move(state, (0,), (int(rng.choice(allowed)),))])
        print("walked")


if __name__ == "__main__":
    with stacks_of(ENGINE_STACK_BYTES):
        (thread := threading.Thread(target=walk_all)).start()
    thread.join()
