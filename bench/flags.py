"""The flags of `rayloom bench`. Those that `vllm bench serve` has too mean what they do there.

What `vllm bench serve` 0.32 has and this benchmark does not is refused by its name.
"""

import ast
import json
import math
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench.load.run import RAMPS
from bench.results.figures import METRICS
from bench.workload.files import FILE_DATA_SETS
from bench.workload.requests import SAMPLING_FIELDS
from bench.workload.traces import MOONCAKE_BLOCK_TOKENS


def _checked(
    convert: Callable[[str], Any], holds: Callable[[Any], object], wanted: str
) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if holds(value := convert(text)):
                return value
        except (ValueError, TypeError, LookupError, SyntaxError):
            pass
        raise ArgumentTypeError(f"must be {wanted}")

    return parse


def _target(text: str) -> tuple[str, float]:
    metric, ms = text.split(":")
    return metric, _POSITIVE(ms)


def _ratios(text: str) -> tuple[float, float]:
    """The range ratio of the input, and that of the output."""
    if not text.lstrip().startswith("{"):
        return float(text), float(text)
    ratios = json.loads(text)
    return float(ratios["input"]), float(ratios["output"])


def _buckets(text: str) -> dict[tuple[int, int], float]:
    """From the weights of each (height, width, frames) to those of each (width, height)."""
    weights = {}
    for shape, weight in dict(ast.literal_eval(text)).items():
        height, width, frames = ast.literal_eval(shape) if isinstance(shape, str) else shape
        if weight and frames != 1:
            raise ArgumentTypeError("must be of images, with 1 frame; the benchmark has no video")
        if weight:
            weights[_SIZE(f"{width}x{height}")] = _POSITIVE(weight)
    return weights


_COUNT = _checked(int, lambda value: value >= 1, "a whole number from 1")
_WHOLE = _checked(int, lambda value: value >= 0, "a whole number from 0")
_POSITIVE = _checked(float, lambda value: 0 < value < math.inf, "a number over 0")
_OR_INF = _checked(float, lambda value: value > 0, "a number over 0, or inf")
_LENGTH = _checked(int, lambda value: value >= 1 or value == -1, "a whole number from 1, or -1")
_RATIO = _checked(float, lambda value: 0 <= value <= 1, "from 0 to 1")
_RATIOS = _checked(
    _ratios,
    lambda pair: all(0 <= one < 1 for one in pair),
    'from 0 to under 1, or two such as {"input": 0.3, "output": 0.5}',
)
_BUCKETS = _checked(_buckets, bool, "like {(256, 256, 1): 0.5, (720, 1280, 1): 0.5}")
_IMAGE_LIMIT = _checked(
    lambda text: int(json.loads(text)["image"]), lambda count: count >= 0, 'like {"image": 3}'
)
_SHARE = _checked(float, lambda value: 0 < value <= 1, "over 0 and at most 1")
_PRECISION = _checked(float, lambda value: value >= 0.01, "at least 0.01")
_OBJECT = _checked(json.loads, lambda value: isinstance(value, dict), "a JSON object")
_PAIR = _checked(
    lambda text: [part.strip() for part in text.split("=", 1)],
    lambda pair: len(pair) == 2 and "".join(pair).isprintable(),
    "like KEY=VALUE",
)
_SIZE = _checked(
    lambda text: tuple(map(int, text.split("x"))),
    lambda size: len(size) == 2 and 0 < min(size) <= max(size) <= 16384,
    "like 640x480, with sides up to 16384",
)
_TARGET = _checked(
    _target, lambda pair: pair[0] in ("ttft", "tpot", "e2el"), "like ttft:500, tpot:50 or e2el:9000"
)
_METRICS = _checked(
    lambda text: text.split(","), lambda names: METRICS.keys() >= set(names), "like ttft,tpot,itl"
)
_PERCENTILES = _checked(
    lambda text: list(map(float, text.split(","))),
    lambda values: all(0 <= value <= 100 for value in values),
    "like 50,90,99",
)


def add_commands(parser: ArgumentParser) -> None:
    commands = parser.add_subparsers(dest="action", required=True)
    serve = commands.add_parser("serve", help="measure a server under load", allow_abbrev=False)
    flag = _group(serve, "Load")
    flag(
        "--num-prompts", int, None, "0 or less is all of a file. Default: 1000, or all of a trace."
    )
    flag("--request-rate", _OR_INF, math.inf, "Requests per second.")
    flag("--max-concurrency", _COUNT, None, "The most in flight. The wait for a slot is not timed.")
    flag("--ramp-up-strategy", str, None, "How the rate goes from start to end.", choices=RAMPS)
    flag("--ramp-up-start-rps", _POSITIVE, None, "A ramp's first rate.")
    flag("--ramp-up-end-rps", _POSITIVE, None, "A ramp's last rate.")
    flag = partial(flag, only=["timed_trace"])
    flag("--self-timed", bool, None, "Send a trace at its own times, as is the default.")
    flag("--timed-trace-speedup", _POSITIVE, 1.0, "Send it so many times as fast.")
    _add_shared_flags(serve)
    flag = _group(serve, "Picture")
    flag("--plot-timeline", bool, False, "Save the result, and a plot of it over time.")

    sweep = commands.add_parser(
        "sweep", help="find the highest rate that meets latency targets", allow_abbrev=False
    )
    flag = _group(sweep, "Search")
    flag("--attainment", _SHARE, 0.99, "The share of requests that must meet all of --goodput.")
    flag("--step-seconds", _POSITIVE, 30, "How long each rate is kept up.")
    flag("--start-rate", _POSITIVE, 1.0, "The first rate to try.")
    flag("--min-rate", _POSITIVE, 0.1, "The lowest rate to try.")
    flag("--max-rate", _POSITIVE, 1024.0, "The highest rate to try.")
    flag("--precision", _PRECISION, 0.1, "End when a rate misses within this share of a pass.")
    _add_shared_flags(sweep)
    # A sweep sets its own counts and rates, even for a trace.
    sweep.set_defaults(num_prompts=None, self_timed=False, plot_timeline=False)

    plot = commands.add_parser("plot", help="draw result files", allow_abbrev=False)
    plot.add_argument("results", type=Path, nargs="+", metavar="RESULT", help="A run or a sweep.")
    flag = _group(plot, "Picture")
    flag("--output", Path, Path("bench.png"), "A .png, .svg or .pdf file.")
    flag("--plot-timeline", bool, False, "Draw load, replicas and latency over time.")


def _add_shared_flags(parser: ArgumentParser) -> None:
    flag = _group(parser, "Server")
    flag("--backend", _backend, "openai", "Completions, or chat.", choices=_BACKENDS)
    flag("--base-url", str, None, "In place of --host and --port. OPENAI_API_KEY holds any key.")
    flag("--host", str, "127.0.0.1", "The server's host.")
    flag("--port", _COUNT, 8000, "The server's port.")
    flag("--endpoint", str, None, "The route. Default: the back end's own.")
    flag("--header", _PAIR, [], "KEY=VALUE for each request.", nargs="*", action="extend")
    flag("--request-id-prefix", str, None, "Send this and the request's number as x-request-id.")
    flag("--insecure", bool, False, "Do not check the server's TLS certificate.")
    flag("--model", str, None, "Default: the first that the server lists.")
    flag("--served-model-name", str, None, "The name in requests, if it is not --model.")
    flag("--lora-modules", str, [], "Adapters, of which each request names one.", nargs="+")
    flag("--lora-assignment", str, "random", "How it gets one.", choices=("random", "round-robin"))
    flag("--tokenizer", str, None, "A name or folder. Default: the model's.")
    flag("--trust-remote-code", bool, False, "Run the code in the tokenizer's repository.")
    flag("--ready-check-timeout-sec", _WHOLE, 0, "How long to wait for the server to come up.")

    _add_data_set_flags(parser)

    flag = _group(parser, "Requests")
    flag("--burstiness", _OR_INF, 1.0, "1 is Poisson, less is burstier, and inf is even.")
    flag("--num-warmups", _WHOLE, 0, "Requests to send first, with prompts of their own.")
    flag("--num-processes", _COUNT, 1, "Client processes.")
    flag("--request-timeout", _POSITIVE, 3600, "Seconds after which a request has failed.")
    flag("--beam-width", _COUNT, None, "Send beam searches of this width, not streamed.")
    flag("--ignore-eos", bool, False, "Random prompts and traces always do.")
    for name, kind in SAMPLING_FIELDS.items():
        flag(f"--{name.replace('_', '-')}", kind, None, "Default: the server's.")
    flag("--logprobs", _WHOLE, None, "Ask for so many alternatives with each token.")
    flag("--extra-body", _OBJECT, {}, "JSON fields for each request.")

    flag = _group(parser, "Results")
    flag("--goodput", _TARGET, [], "Targets in ms, like ttft:500 tpot:50 e2el:9000.", nargs="+")
    flag("--percentile-metrics", _METRICS, "ttft,tpot,itl,e2el", "The latencies to print.")
    flag("--metric-percentiles", _PERCENTILES, "99", "The percentiles to report.")
    flag("--disable-tqdm", bool, False, "Show no progress bar.")
    flag("--label", str, None, "Names the server in the result and in plots.")
    flag("--metadata", _PAIR, [], "KEY=VALUE to keep in the result.", nargs="*")
    flag("--save-result", bool, False, "Write a result file.")
    flag("--save-detailed", bool, False, "Write one with each request's times and text.")
    flag("--append-result", bool, False, "Add the result to the file, as one more line.")
    flag("--result-filename", str, None, "Write one of this name.")
    flag("--result-dir", Path, Path(), "Its folder.")
    _add_refused_flags(parser)


def _add_data_set_flags(parser: ArgumentParser) -> None:
    flag = _group(parser, "Prompts")
    flag("--dataset-name", _data_set, "random", "custom is JSON Lines.", choices=_DATA_SETS)
    flag("--seed", _WHOLE, 0, "The same seed gives the same prompts and arrivals.")
    flag("--input-len", _COUNT, None, "In place of --random-input-len.", only=_RANDOM)
    flag("--output-len", _LENGTH, None, "In place of the data set's own flag for it.")
    flag("--chat-template-kwargs", _OBJECT, {}, "JSON variables for the chat template.")
    flag("--enable-multimodal-chat", bool, False, "--backend openai-chat always sends messages.")

    flag = partial(_group(parser, "Random prompts"), only=_RANDOM)
    flag("--random-input-len", _COUNT, 1024, "Prompt tokens, as the server counts them.")
    flag("--random-output-len", _COUNT, 128, "Output tokens.")
    flag("--random-range-ratio", _RATIOS, (0, 0), "Both lengths vary evenly, up to this share.")
    flag("--random-prefix-len", _WHOLE, 0, "Tokens that all prompts share, on top of the input.")
    flag("--random-token-ids", bool, False, "Send token ids, not text.", only=_MADE_UP)
    flag = partial(flag, only=["random-mm"])
    flag("--random-mm-base-items-per-request", _WHOLE, 1, "Images in a random-mm request.")
    flag("--random-mm-num-mm-items-range-ratio", _RATIO, 0.0, "That varies up to this share.")
    flag("--random-mm-limit-mm-per-prompt", _IMAGE_LIMIT, None, 'The most, as {"image": 3}.')
    flag("--random-image-size", _SIZE, [(512, 512)], "WxH. Each image takes one.", nargs="+")
    flag("--random-mm-bucket-config", _BUCKETS, {}, "Or sizes with weights: {(H, W, 1): 0.5, ...}.")
    flag = partial(flag, only=["prefix_repetition"])
    flag("--prefix-repetition-num-prefixes", _COUNT, 10, "Each prompt starts with one of so many.")
    flag("--prefix-repetition-prefix-len", _WHOLE, 256, "The tokens of each.")
    flag("--prefix-repetition-suffix-len", _COUNT, 256, "A prompt's own tokens after it.")
    flag("--prefix-repetition-output-len", _COUNT, 128, "Output tokens.")

    flag = _group(parser, "Prompts from a file")
    flag("--dataset-path", Path, None, "The file of sharegpt, custom, spec_bench or timed_trace.")
    flag("--disable-shuffle", bool, False, "Keep the prompts in their order.")
    flag("--oversample", bool, True, "Go through a file again if it has too few prompts.")
    flag("--skip-chat-template", bool, False, "Send a completion's prompt as the file has it.")
    flag("--sharegpt-output-len", _COUNT, None, "Default: the answer's length.", only=["sharegpt"])
    flag("--custom-output-len", _LENGTH, None, "Default: output_tokens, or 256.", only=["custom"])
    flag = partial(flag, only=["spec_bench"])
    flag("--spec-bench-output-len", _COUNT, 256, "Output tokens.")
    flag("--spec-bench-category", str, None, "Default: all of them.")

    flag = partial(_group(parser, "Prompts from a trace"), only=["timed_trace"])
    flag("--timed-trace-input-scale", _POSITIVE, 1.0, "Multiplies prompts and their prefixes.")
    flag("--timed-trace-output-scale", _POSITIVE, 1.0, "Multiplies output lengths.")
    flag("--timed-trace-chunk-hash-size", _COUNT, MOONCAKE_BLOCK_TOKENS, "Tokens for each hash id.")
    flag("--timed-trace-sec-multiplier", _POSITIVE, None, "Default: 0.001 for JSON, 1 for CSV.")


_BACKENDS = ("openai", "vllm", "openai-chat")
_RANDOM = ("random", "random-mm")
_MADE_UP = (*_RANDOM, "prefix_repetition")
_DATA_SETS = (*_MADE_UP, *FILE_DATA_SETS, "timed_trace")


def _group(parser: ArgumentParser, title: str) -> Callable[..., None]:
    group = parser.add_argument_group(title)

    def flag(name: str, kind: Any, default: Any, text: str, only: Any = (), **more: Any) -> None:
        """`only` has the data sets that read it, unless all do."""
        if kind is bool:
            more["action"] = BooleanOptionalAction
        else:
            more |= {"type": kind, "metavar": None if "choices" in more else "VALUE"}
            if not isinstance(default, list | tuple | dict | None):
                text += f" Default: {default}."
        action = group.add_argument(name, default=default, help=text, **more)
        if only:
            known = parser.get_default("data_set_flags") or {}
            parser.set_defaults(data_set_flags=known | {action: only})

    return flag


# Each data set, with the flags that only it reads. Older releases of vLLM had sonnet.
_LACKING_DATA_SETS = {
    "hf": """hf-name hf-subset hf-split hf-output-len no-stream bfcl-categories
        blazedit-min-distance blazedit-max-distance asr-min-audio-len-sec asr-max-audio-len-sec""",
    "speed_bench": "speed-bench-dataset-subset speed-bench-output-len speed-bench-category",
    "sonnet": "sonnet-input-len sonnet-output-len sonnet-prefix-len",
    "custom_image": "custom-ensure-client-side-data",
    "custom_audio": "",
    "random-rerank": "no-reranker",
    "burstgpt": "",
}
_ONLY_TEXT = "the benchmark sends only completions (--backend openai) and chats (openai-chat)"
_TRACE_LABELS = {
    f"timed-trace-label-{key.replace('_', '-')}": (key,)
    for key in ("timestamp", "input_length", "output_length", "hash_ids")
}
_LACKING_FEATURES = {
    "a trace's keys must have Mooncake's names": " ".join(_TRACE_LABELS),
    _ONLY_TEXT: "random-batch-size",
    "the benchmark counts tokens with a Hugging Face tokenizer, and needs one": (
        "tokenizer-mode skip-tokenizer-init"
    ),
    "a beam search needs a width, so give --beam-width": "use-beam-search",
    "the benchmark sends no probes; start a second one with --output-len 1": "probe-request-rate",
    "the benchmark does not start a server's profiler": "profile",
    "the benchmark has no such plot; --plot-timeline draws a run over time": (
        "timeline-itl-thresholds plot-dataset-stats"
    ),
}
# With these values, a flag asks for nothing.
_HARMLESS = _TRACE_LABELS | {
    "random-batch-size": ("1",),
    "tokenizer-mode": ("auto", "hf"),
    "probe-request-rate": ("0", "0.0"),
}


def _add_refused_flags(parser: ArgumentParser) -> None:
    of_data_sets = {_lack_of(name): flags for name, flags in _LACKING_DATA_SETS.items()}
    for reason, flags in (of_data_sets | _LACKING_FEATURES).items():
        for flag in flags.split():
            check = partial(_refuse, reason, _HARMLESS.get(flag, ()))
            # A switch has no value, so argparse checks `const` in its place.
            parser.add_argument(f"--{flag}", nargs="?", const="", type=check, help=SUPPRESS)


def _data_set(name: str) -> str:
    if name in _LACKING_DATA_SETS:
        raise ArgumentTypeError(_lack_of(name))
    return name


def _backend(name: str) -> str:
    if name.startswith(("openai-", "vllm-", "infinity-")) and name != "openai-chat":
        raise ArgumentTypeError(f"{_ONLY_TEXT}, and has no {name}")
    return name


def _lack_of(data_set: str) -> str:
    return f"the benchmark has no {data_set} data set; --dataset-name custom takes any text prompts"


def _refuse(reason: str, harmless: tuple[str, ...], value: str) -> None:
    if value not in harmless:
        raise ArgumentTypeError(reason)
