"""Ray Data: maps a column of a dataset to answers or to vectors, and keeps the other columns.

A few actors keep a bounded number of rows open at the app. Only they and the app's ingress know of
a row until it has its answer, so the engines can come, go and die meanwhile.
"""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
    """Adds the answer, its reasoning, why it ended, the numbers of tokens, and the error.

    `column` has texts, token ids or chats. With `as_chat` or images, a text is a user's message.
    """
    params = sampling_params or SamplingParams()
    for name in ("logprobs", "prompt_logprobs"):
        if getattr(params, name) is not None:
            raise ValueError(f"{name} is not supported on a dataset")
    return _map(
        dataset,
        llm,
        Generate,
        column=column,
        output_column=output_column,
        error_column=error_column,
        params=params,
        image_column=image_column,
        as_chat=as_chat,
        lora_request=lora_request,
        chat_template_kwargs=chat_template_kwargs,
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
    names = {"column": column, "output_column": output_column, "error_column": error_column}
    return _map(dataset, llm, Embed, **names, params=pooling_params)


def _map(dataset: "Dataset", llm: _Model, stage: type, **fields: object) -> "Dataset":
    import ray

    llm = llm if isinstance(llm, LLM | AsyncLLM) else LLM(llm)
    llm = llm.aio if isinstance(llm, LLM) else llm
    sender, labels = llm._client.sender, None
    if getattr(sender.connect, "func", None) is BySocket:
        # An LLM that is older than the caller's Ray has a server that only this machine can reach.
        labels = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    num_actors = -(-sender.max_concurrency // OPEN_PER_ENGINE)
    return dataset.map_batches(
        stage,
        # The dataset holds the LLM from now on, and so keeps an app that the LLM has started.
        fn_constructor_kwargs=fields | {"llm": llm, "num_actors": num_actors},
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


@dataclass(kw_only=True)
class _Stage:
    llm: AsyncLLM
    num_actors: int
    column: str
    output_column: str
    error_column: str

    def __post_init__(self) -> None:
        self.llm._client.sender.max_concurrency //= self.num_actors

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
        added[self.error_column] = pyarrow.array(causes, pyarrow.string())
        for name, values in added.items():
            if name in batch.column_names:
                raise ValueError(f"the dataset has a column {name!r} already; rename or drop it")
            batch = batch.append_column(name, values)
        return batch


@dataclass(kw_only=True)
class Generate(_Stage):
    params: SamplingParams
    image_column: str | None
    as_chat: bool
    lora_request: LoRARequest | None
    chat_template_kwargs: dict[str, Any] | None

    async def _answers(self, batch: "pyarrow.Table") -> list[Any]:
        rows = self._values(batch, self.column)
        options: Any = {"lora_request": self.lora_request, "return_exceptions": True}
        has_chats = any(
            isinstance(part, dict) for row in rows if isinstance(row, list) for part in row[:1]
        )
        if has_chats or self.as_chat or self.image_column:
            images = self._values(batch, self.image_column) if self.image_column else None
            chats = list(map(_as_chat, rows, images or [None] * len(rows)))
            options["chat_template_kwargs"] = self.chat_template_kwargs
            return await self.llm.chat(chats, self.params, **options)
        if self.chat_template_kwargs and any(isinstance(row, str) for row in rows):
            raise ValueError("chat_template_kwargs needs a column of chats, or as_chat")
        return await self.llm.generate(_as_prompts(rows), self.params, **options)

    async def __call__(self, batch: "pyarrow.Table") -> "pyarrow.Table":
        import pyarrow

        text, has_several = pyarrow.string(), (self.params.n or 1) > 1

        def of_outputs(field: str) -> tuple[Any, Any]:
            if has_several:
                return pyarrow.list_(text), lambda one: [
                    getattr(each, field) for each in one.outputs
                ]
            return text, lambda one: getattr(one.outputs[0], field)

        columns = {
            self.output_column: of_outputs("text"),
            "generated_reasoning": of_outputs("reasoning"),
            "finish_reason": of_outputs("finish_reason"),
            "num_input_tokens": (pyarrow.int64(), lambda one: len(one.prompt_token_ids)),
            "num_generated_tokens": (
                pyarrow.int64(),
                lambda one: sum(len(each.token_ids) for each in one.outputs),
            ),
        }
        return self._extended(batch, await self._answers(batch), columns)


@dataclass(kw_only=True)
class Embed(_Stage):
    params: PoolingParams | None

    async def __call__(self, batch: "pyarrow.Table") -> "pyarrow.Table":
        import pyarrow

        prompts = _as_prompts(self._values(batch, self.column))
        results = await self.llm.embed(prompts, pooling_params=self.params, return_exceptions=True)
        vectors = pyarrow.list_(pyarrow.float32()), lambda one: one.outputs.embedding
        return self._extended(batch, results, {self.output_column: vectors})


def _as_prompts(rows: list[Any]) -> list[Any]:
    """A bare list of numbers would be taken for the token ids of one prompt."""
    return [{"prompt": row} for row in rows]


def _as_chat(row: Any, images: Any) -> Any:
    """Puts the images before the text of the last message. A bad row is left for the app."""
    row = {"role": "user", "content": row} if isinstance(row, str) else _without_nulls(row)
    messages = [row] if isinstance(row, dict) else row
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
