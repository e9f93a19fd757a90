"""Ray Data: maps a column of a dataset to answers or to vectors, and keeps the other columns.

A few actors keep a bounded number of rows open at the app. Only they and the app's ingress know of
a row until it has its answer, so the engines can come, go and die meanwhile.
"""

import os
from typing import TYPE_CHECKING, Any

from rayloom.client import Client
from rayloom.errors import RequestError
from rayloom.llm import LLM, AsyncLLM
from rayloom.params import LoRARequest, PoolingParams, SamplingParams
from rayloom.sender import OPEN_PER_ENGINE
from rayloom.transports import BySocket

if TYPE_CHECKING:
    import pyarrow
    from ray.data import Dataset

_Model = LLM | AsyncLLM | str | os.PathLike[str]
# Ray Data gives an actor's task four batches at once, and an actor gets so many tasks at once.
_BATCH_ROWS, _TASKS_PER_ACTOR = 512, 4
# An error that blames one of these, or no field at all, is the row's own.
_FIELDS_OF_A_ROW = None, "prompt", "messages", "input"


def generate(
    dataset: "Dataset",
    llm: _Model,
    sampling_params: SamplingParams | None = None,
    *,
    column: str = "prompt",
    image_column: str | None = None,
    as_chat: bool = False,
    output_column: str = "generated_text",
    error_column: str = "error",
    lora_request: LoRARequest | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
) -> "Dataset":
    """Adds the answer, `finish_reason`, `num_input_tokens`, `num_generated_tokens` and the error.

    `column` has texts, token ids or chats. With `as_chat` or images, a text is a user's message.
    """
    params = sampling_params or SamplingParams()
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(params, name) is not None:
            raise ValueError(f"{name} is not supported on a dataset")
    options = {"sampling_params": params, "lora_request": lora_request}
    names = column, output_column, error_column
    return _map(
        dataset, llm, Generate, *names, image_column, as_chat, chat_template_kwargs, options
    )


def embed(
    dataset: "Dataset",
    llm: _Model,
    pooling_params: PoolingParams | None = None,
    *,
    column: str = "prompt",
    output_column: str = "embedding",
    error_column: str = "error",
) -> "Dataset":
    """Adds the vector, as a list of float32, and the error."""
    return _map(dataset, llm, Embed, column, output_column, error_column, pooling_params)


def _map(dataset: "Dataset", llm: _Model, stage: type, *arguments: object) -> "Dataset":
    import ray

    view = llm if isinstance(llm, LLM | AsyncLLM) else LLM(llm)
    sender, labels = view._client.sender, None
    if getattr(sender.connect, "func", None) is BySocket:
        # An LLM that is older than the caller's Ray has a server that only this machine can reach.
        labels = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    num_actors = -(-sender.max_concurrency // OPEN_PER_ENGINE)
    return dataset.map_batches(
        stage,
        # The dataset holds the client from now on, and so keeps an app that the client owns.
        fn_constructor_args=(view._client, view._model, num_actors, *arguments),
        batch_size=_BATCH_ROWS,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            size=num_actors,
            max_concurrent_calls_per_actor=_TASKS_PER_ACTOR,
            enable_true_multi_threading=True,
        ),
        # The actors mostly wait, and must leave the cluster's CPUs to the other stages.
        num_cpus=0,
        label_selector=labels,
    )


class _Stage:
    def __init__(self, client: Client, model: str | None, num_actors: int, *names: str) -> None:
        client.sender.max_concurrency //= num_actors
        self._llm = AsyncLLM._of(client, model)
        self._column, self._output_column, self._error_column = names

    def _values(self, batch: "pyarrow.Table", name: str) -> list[Any]:
        if name not in batch.column_names:
            raise ValueError(f"the dataset has no column {name!r}, only {batch.column_names}")
        return batch[name].to_pylist()

    def _extended(
        self, batch: "pyarrow.Table", results: list[Any], columns: dict[str, tuple[Any, Any]]
    ) -> "pyarrow.Table":
        """Each column has its type, and what to take of a result. A batch may have only nulls."""
        import pyarrow

        errors = [one if isinstance(one, RequestError) else None for one in results]
        for error in filter(None, errors):
            if error.param not in _FIELDS_OF_A_ROW:
                raise ValueError(error.cause)
        added = {
            name: pyarrow.array(
                [None if error else take(one) for one, error in zip(results, errors, strict=True)],
                kind,
            )
            for name, (kind, take) in columns.items()
        }
        causes = [error and error.cause for error in errors]
        added[self._error_column] = pyarrow.array(causes, pyarrow.string())
        for name, values in added.items():
            if name in batch.column_names:
                raise ValueError(f"the dataset has a column {name!r} already; rename or drop it")
            batch = batch.append_column(name, values)
        return batch


class Generate(_Stage):
    def __init__(self, *arguments: Any) -> None:
        *common, self._image_column, self._as_chat, self._variables, self._options = arguments
        super().__init__(*common)

    async def __call__(self, batch: "pyarrow.Table") -> "pyarrow.Table":
        import pyarrow

        rows = self._values(batch, self._column)
        has_chats = any(isinstance(row, list) and row and isinstance(row[0], dict) for row in rows)
        is_chat = bool(has_chats or self._as_chat or self._image_column)
        if is_chat:
            images = self._values(batch, self._image_column) if self._image_column else None
            rows = list(map(_as_chat, rows, images or [None] * len(rows)))
        elif self._variables and any(isinstance(row, str) for row in rows):
            raise ValueError("chat_template_kwargs needs a column of chats, or as_chat")
        shared = {"chat_template_kwargs": self._variables}
        calls = await self._llm._generation(
            rows, is_chat, **self._options, priority=None, shared=shared
        )
        results = await self._llm._answer_all(calls, bar=False, return_exceptions=True)

        text, has_several = pyarrow.string(), (self._options["sampling_params"].n or 1) > 1

        def of_outputs(field: str) -> tuple[Any, Any]:
            if has_several:
                return pyarrow.list_(text), lambda one: [
                    getattr(each, field) for each in one.outputs
                ]
            return text, lambda one: getattr(one.outputs[0], field)

        columns = {
            self._output_column: of_outputs("text"),
            "finish_reason": of_outputs("finish_reason"),
            "num_input_tokens": (pyarrow.int64(), lambda one: len(one.prompt_token_ids)),
            "num_generated_tokens": (
                pyarrow.int64(),
                lambda one: sum(len(each.token_ids) for each in one.outputs),
            ),
        }
        return self._extended(batch, results, columns)


class Embed(_Stage):
    def __init__(self, *arguments: Any) -> None:
        *common, self._params = arguments
        super().__init__(*common)

    async def __call__(self, batch: "pyarrow.Table") -> "pyarrow.Table":
        import pyarrow

        prompts: Any = [{"prompt": row} for row in self._values(batch, self._column)]
        results = await self._llm.embed(
            prompts, pooling_params=self._params, return_exceptions=True
        )
        vectors = pyarrow.list_(pyarrow.float32()), lambda one: one.outputs.embedding
        return self._extended(batch, results, {self._output_column: vectors})


def _as_chat(row: Any, images: Any) -> Any:
    """Puts the images before the text of the last message. A bad row is left for the app."""
    messages = [{"role": "user", "content": row}] if isinstance(row, str) else _without_nulls(row)
    if images is None or not (isinstance(messages, list) and messages):
        return messages
    *earlier, last = messages
    if not isinstance(last, dict):
        return messages
    content = last.get("content", [])
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    # Hugging Face's datasets keep a file's bytes in a struct.
    shown = [
        {"type": "image_pil", "image_pil": one.get("bytes") if isinstance(one, dict) else one}
        for one in (images if isinstance(images, list) else [images])
    ]
    return [*earlier, last | {"content": shown + parts}]


def _without_nulls(value: Any) -> Any:
    """Arrow gives each struct of a column all the keys that any of them has."""
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    if isinstance(value, dict):
        return {key: _without_nulls(one) for key, one in value.items() if one is not None}
    return value
