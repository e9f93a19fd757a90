"""Rayloom from Python. docs/python.md is the manual.

This package is a client of the app. It imports none of the app's folders, whose names a user's own
modules may have, and it imports Ray and aiohttp only when they are needed.
"""

from rayloom import data
from rayloom.composition import bind
from rayloom.errors import AppError, RayloomError, RequestError
from rayloom.llm import LLM, AsyncLLM, connect
from rayloom.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    CompletionOutput,
    EmbeddingOutput,
    Logprob,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
)
from rayloom.params import (
    BeamSearchParams,
    LoRARequest,
    PoolingParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)

__all__ = [
    "LLM",
    "AppError",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RayloomError",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "ScoringOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "bind",
    "connect",
    "data",
]
