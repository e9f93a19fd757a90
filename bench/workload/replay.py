"""The timed_trace data set: prompts of a trace's lengths, which share what its prompts shared."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from decimal import ROUND_DOWN, Context
from itertools import pairwise

import numpy as np
from numpy.random import Generator

from bench import BenchError
from bench.workload.counting import Prompt
from bench.workload.traces import TracedRequest, read_trace


class Replay:
    def __init__(self, options: Namespace, context: int | None) -> None:
        if options.backend == "openai-chat":
            raise BenchError("a trace's prompts are token ids, which need --backend openai")
        self._options = options
        self._block_tokens = options.timed_trace_chunk_hash_size
        path, wanted = options.dataset_path, options.num_prompts or 0
        whole = read_trace(path, self._block_tokens, options.timed_trace_sec_multiplier)
        self._trace = whole[:wanted] if wanted > 0 else whole
        if context:
            self._check_fit(context)
        # These are the seconds at which requests are due, unless a rate sets them.
        self.arrivals: list[float] | None = None
        note = f"Taking {len(self._trace):,} of the {len(whole):,} requests in {path}"
        if options.self_timed is not False:
            self.arrivals = [one.at_s / options.timed_trace_speedup for one in self._trace]
            note += f", to be sent over {self.arrivals[-1]:,.1f} s"
        print(f"{note}.", file=sys.stderr)

    def count(self, most: int | None) -> int:
        return len(self._trace[:most])

    def prompts(self, count: int, vocabulary: Sequence[int], rng: Generator) -> Iterator[Prompt]:
        """Past its end the trace starts again with new tokens, so that warm-ups cache none of it.

        The prompts are made one at a time, since an hour's trace may have 100 million tokens.
        """
        ids, seed = np.array(vocabulary), int(rng.integers(2**63))
        for number in range(count):
            lap, index = divmod(number, len(self._trace))
            request = self._trace[index]
            length, output = self._lengths(request)
            # Each edge is scaled, and not the block's size, so that rounding does not add up.
            starts = (self._block_tokens * at for at in range(len(request.block_ids) + 1))
            edges = [
                min(_scaled(at, self._options.timed_trace_input_scale), length) for at in starts
            ]
            # A block's id seeds its tokens. What has no id is the request's own.
            keys = [*((0, one % 2**64) for one in request.block_ids), (1, index)]
            blocks = [
                np.random.default_rng([seed, lap, *key]).choice(ids, end - start)
                for key, (start, end) in zip(keys, pairwise([*edges, length]), strict=True)
            ]
            yield Prompt(np.concatenate(blocks).tolist(), length, output)

    def _lengths(self, request: TracedRequest) -> tuple[int, int]:
        options = self._options
        output = _scaled(request.output_tokens, options.timed_trace_output_scale)
        # An --output-len of -1 asks for the file's own lengths.
        fixed = max(options.output_len or 0, 0)
        return _scaled(request.prompt_tokens, options.timed_trace_input_scale), fixed or output

    def _check_fit(self, context: int) -> None:
        lengths = map(self._lengths, self._trace)
        if not (over := [pair for pair in lengths if sum(pair) > context]):
            return
        # One token is kept free for the rounding up.
        share = min((context - output - 1) / prompt for prompt, output in over)
        fitting = Context(2, ROUND_DOWN).create_decimal(
            share * self._options.timed_trace_input_scale
        )
        advice = f"--timed-trace-input-scale {fitting:f} would fit"
        raise BenchError(
            f"{len(over):,} of {len(self._trace):,} requests take up to {max(map(sum, over)):,} "
            f"tokens, and the server's context is {context:,}; "
            + (advice if share > 0 else "lower --timed-trace-output-scale or --output-len first")
        )


def _scaled(tokens: int, scale: float) -> int:
    """Rounds up, so that no prompt or output is left without a token."""
    # The product is made a little smaller, because 100 * 1.1 is a little over 110.
    return math.ceil(tokens * scale * (1 - 1e-12))
