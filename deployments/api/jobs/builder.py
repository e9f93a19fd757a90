"""From a request body to a job: the checks that need the model, and tokenizing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from deployments.api.card import ModelCard
from deployments.api.errors import ApiError, invalid
from deployments.api.jobs.body import parse_object
from deployments.api.jobs.chats import Chats, Rendered
from deployments.api.jobs.forms.constraints import Constraints
from deployments.api.jobs.sampling import check_ids, sampling_of
from deployments.api.jobs.searches import as_search
from deployments.api.schema import (
    Body,
    Chat,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeChatRequest,
    TokenizeRequest,
)
from deployments.config import Config
from deployments.transport.job import Job, Prompt
from engine.messages import SamplingParams, TokenIds
from engine.snapshot import Room
from postprocess.messages import Markup, TextParams
from preprocess.families.family import Family, Size
from preprocess.prompts import PromptEncoder, PromptError, PromptTooLong
from preprocess.special_text import is_escaped

_Body = TypeVar("_Body", bound=Body)
# A prompt's ids, and what to echo of it.
_Encoded = tuple[TokenIds, str]

_DEFAULT_COMPLETION_TOKENS = 16


class AwaitingImages(NamedTuple):
    """A checked chat, whose prompt depends on the sizes of its images."""

    urls: list[str]


class JobBuilder:
    """Safe to call from several threads."""

    def __init__(
        self,
        config: Config,
        card: ModelCard,
        encoder: PromptEncoder,
        family: Family | None,
        room: Callable[[], Room | None],
        before_slow_work: Callable[[str], None] = lambda field: None,
    ) -> None:
        """`before_slow_work` gets a field that can take long or crash, however short the body."""
        self._before_slow_work = before_slow_work
        self._room = room
        self._config = config
        self._card = card
        self._encoder = encoder
        self._family = family
        self._chats = Chats(config, card, encoder, family)
        self._constraints = Constraints(config, card, encoder, before_slow_work)
        self._defaults = card.defaults.model_dump(exclude_unset=True, exclude={"max_new_tokens"})

    @property
    def _context(self) -> int:
        """The model's own, unless none was configured and a KV cache holds less."""
        return min(self._card.max_model_len, (self._room() or self._card).max_model_len)

    def completion(self, body: bytes) -> tuple[GenerationRequest, Job]:
        request = self._parse(CompletionRequest, parse_object(body, self._config.max_json_depth))
        prompts = _split_prompts(request.prompt)
        if len(prompts) > self._config.max_prompts:
            raise invalid("prompt", f"is over the limit of {self._config.max_prompts} prompts")
        self._check_choices(len(prompts) * request.n)
        encoded = (self._encode(request, prompt, request.add_special_tokens) for prompt in prompts)
        with self._blaming("prompt", request.least_output):
            return request, self._job(request, encoded, "prompt", _DEFAULT_COMPLETION_TOKENS)

    def chat(
        self, body: bytes, image_sizes: list[Size] | None = None
    ) -> tuple[GenerationRequest, Job | AwaitingImages]:
        request = self._parse(ChatRequest, parse_object(body, self._config.max_json_depth))
        self._check_choices(request.n)
        with self._blaming("messages", request.least_output):
            rendered = self._render(request)
            if self._family and rendered.image_urls:
                if request.truncate_prompt_tokens:
                    raise invalid("truncate_prompt_tokens", "is not supported with images")
                if image_sizes is None:
                    return request, AwaitingImages(rendered.image_urls)
                return request, self._with_images(self._family, request, rendered, image_sizes)
            prompt, _ = self._encode(request, rendered.text, rendered.add_special_tokens)
            return request, self._chat_job(request, rendered, prompt)

    def tokenize(self, body: bytes) -> dict[str, Any]:
        fields = parse_object(body, self._config.max_json_depth)
        request: TokenizeChatRequest | TokenizeRequest
        with self._blaming("messages" if fields.get("messages") is not None else "prompt", 0):
            if fields.get("messages") is not None:
                request = self._parse(TokenizeChatRequest, fields)
                text, special_tokens, urls, _ = self._render(request)
                if urls:
                    raise PromptError("/tokenize takes no images")
            else:
                request = self._parse(TokenizeRequest, fields)
                text, special_tokens = request.prompt, request.add_special_tokens
            tokens = self._encoder.tokenize(text, special_tokens)
        return {
            "count": len(tokens),
            "max_model_len": self._context,
            "tokens": tokens,
            "token_strs": self._encoder.spell(tokens) if request.return_token_strs else None,
        }

    def detokenize(self, body: bytes) -> dict[str, Any]:
        request = self._parse(DetokenizeRequest, parse_object(body, self._config.max_json_depth))
        check_ids("tokens", request.tokens, self._card)
        return {"prompt": self._encoder.decode(request.tokens, skip_special_tokens=False)}

    def _render(self, chat: Chat) -> Rendered:
        rendered = self._chats.render(chat)
        if is_escaped(rendered.text):
            self._before_slow_work("messages")
        return rendered

    def _encode(self, request: GenerationRequest, prompt: Any, special_tokens: bool) -> _Encoded:
        keep = request.truncate_prompt_tokens
        if keep == -1:
            keep = max(self._context - request.least_output, 1)
        if keep and keep > self._context:
            raise invalid("truncate_prompt_tokens", f"is over {self._context}, the context")
        from_start = request.truncation_side == "right"
        if isinstance(prompt, str):
            enough = self._encoder.enough_of(prompt, keep, from_start)
            whole = self._encoder.from_text(enough, special_tokens)
        else:
            whole = self._encoder.from_ids(prompt)
        token_ids = whole if not keep else whole[:keep] if from_start else whole[-keep:]
        if isinstance(prompt, str) and len(token_ids) == len(whole):
            return token_ids, prompt
        shown = token_ids[: self._card.max_model_len].tolist() if request.echo else []
        return token_ids, self._encoder.decode(shown, request.skip_special_tokens)

    def _with_images(
        self, family: Family, request: ChatRequest, rendered: Rendered, sizes: list[Size]
    ) -> Job:
        self._before_slow_work("messages")
        prompt, starts = family.expand(rendered.text, sizes, rendered.add_special_tokens)
        job = self._chat_job(request, rendered, prompt)
        return replace(job, prompts=[replace(job.prompts[0], image_starts=starts)])

    def _chat_job(self, request: ChatRequest, rendered: Rendered, prompt: TokenIds) -> Job:
        default = self._card.defaults.max_new_tokens or self._card.max_model_len
        markup = self._chats.markup(request, rendered)
        return self._job(request, [(prompt, rendered.begun)], "messages", default, markup)

    def _parse(self, kind: type[_Body], fields: dict[str, Any]) -> _Body:
        request = kind.parse(fields, self._defaults)
        if request.model and request.model not in self._config.model_names:
            raise ApiError(f"The model `{request.model:.200}` does not exist.", "model", 404)
        return request

    def _check_choices(self, choices: int) -> None:
        if choices > self._config.max_choices:
            raise invalid("n", f"times the prompts is over the limit of {self._config.max_choices}")

    def _job(
        self,
        request: GenerationRequest,
        encoded: Iterable[_Encoded],
        field: str,
        default: int,
        markup: Markup | None = None,
    ) -> Job:
        config, card = self._config, self._card
        if items := self._constraints.items_of(request):
            default = int(items.lengths.max()) + 1
        # The engine always makes a token. The reply leaves it out if none was asked for.
        most = (
            max(default, request.min_tokens) if request.max_tokens is None else request.max_tokens
        )
        sampling, scored = sampling_of(request, most or 1, config, card), 0
        prompts: list[Prompt] = []
        reachable: dict[int, SamplingParams] = {}
        for token_ids, echo in encoded:
            room = self._context - len(token_ids)
            if room < request.least_output:
                raise self._too_long(field, str(len(token_ids)), request.least_output)
            if not prompts:
                constraint = self._constraints.of(request, markup or Markup(), token_ids, items)
                sampling = replace(sampling, constraint=constraint)
            if sampling.prompt_logprobs is not None:
                scored += len(token_ids) * (1 + sampling.prompt_logprobs) * request.n
            fitted = sampling if sampling.max_tokens <= room else replace(sampling, max_tokens=room)
            # An item of a catalogue is a text of its own, with no space ahead of its first word.
            tail = [] if items else self._encoder.tail(token_ids, request.skip_special_tokens)
            prompt = Prompt(
                token_ids=token_ids, tail=tail, sampling=fitted, echo=echo if request.echo else ""
            )
            if request.use_beam_search:
                prompt = as_search(prompt, request, config, self._room())
            if items:
                # The prompts of a request mostly have the same room, and then share the work.
                if (most := prompt.sampling.max_tokens) not in reachable:
                    reachable[most] = self._constraints.with_catalogue(
                        request, prompt.sampling, items
                    )
                prompt = replace(prompt, sampling=reachable[most])
            prompts.append(prompt)
        if scored > (limit := config.max_prompt_logprobs):
            problem = f"its tokens times n times (1 + top logprobs) are over the limit of {limit}"
            raise invalid(field, problem)
        # As in vLLM, a beam that ends with EOS names it as its stop_reason.
        silent_eos = not (request.ignore_eos or request.use_beam_search)
        text = TextParams(
            stop=tuple(request.stop),
            include_stop_str_in_output=request.include_stop_str_in_output,
            min_tokens=request.min_tokens,
            skip_special_tokens=request.skip_special_tokens,
            spaces_between_special_tokens=request.spaces_between_special_tokens,
            eos_token_ids=card.eos_token_ids if silent_eos else (),
            markup=markup,
            logprobs=sampling.logprobs is not None and not request.use_beam_search,
        )
        return Job(
            prompts=prompts,
            n=request.n,
            text=text,
            priority=request.priority,
            salt=(request.cache_salt or "").encode(),
        )

    @contextmanager
    def _blaming(self, field: str, output: int) -> Iterator[None]:
        try:
            yield
        except PromptError as error:
            raise invalid(field, str(error)) from None
        except PromptTooLong as error:
            raise self._too_long(field, f"at least {error.at_least}", output) from None

    def _too_long(self, field: str, prompt_size: str, output: int) -> ApiError:
        return ApiError(
            f"This model's maximum context length is {self._context} tokens. "
            f"The prompt has {prompt_size} tokens, and the output needs "
            f"{output}. Shorten the {field} or lower max_tokens.",
            field,
        )


def _split_prompts(prompt: Any) -> list[Any]:
    if isinstance(prompt, str):
        return [prompt]
    if isinstance(prompt, list):
        if not prompt or isinstance(prompt[0], int):
            return [prompt]
        if set(map(type, prompt)) in ({str}, {list}):
            return prompt
    raise invalid("prompt", "must be a string, strings, token ids, or lists of token ids")
