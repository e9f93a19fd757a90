"""From a request to a job: the checks that need the model, and tokenizing."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, Self

from engine.messages import SamplingParams, TokenIds
from postprocess.messages import Markup, TextParams
from preprocess.card import EngineLimits, ModelCard
from preprocess.config import PreprocessConfig
from preprocess.errors import RequestError, blame_field, invalid
from preprocess.families.family import Expanded, Size, VisionFamily
from preprocess.job import EmbeddingJob, Job, Prompt
from preprocess.jobs.catalogues import with_catalogue
from preprocess.jobs.chats import Chats, Rendered
from preprocess.jobs.embeddings import embedding_job
from preprocess.jobs.pairs import PairJobs
from preprocess.jobs.sampling import as_search, check_ids, sampling_of
from preprocess.output_formats.constraints import ConstraintBuilder
from preprocess.prompts import PromptEncoder, PromptError, PromptTooLong
from preprocess.requests import (
    Chat,
    DetokenizeRequest,
    EmbeddingRequest,
    GenerationRequest,
    Prompts,
    ScoreRequest,
    TokenizeRequest,
    Tokens,
)
from preprocess.special_text import is_escaped

# A prompt's ids, and what to echo of it.
_Encoded = tuple[TokenIds, str]

# Empty until the images have been opened. A size is None if its image cannot be read.
ImageSizes = Sequence[Size | None]

_DEFAULT_COMPLETION_TOKENS = 16


class AwaitingImages(NamedTuple):
    """A chat whose prompt depends on the sizes of its images."""

    # Build this one with their sizes. Its messages have been read, and it no longer has the URLs.
    request: GenerationRequest | TokenizeRequest
    urls: list[str]
    # The numbers of those that came from tools. A note stands for one that cannot be read.
    optional: frozenset[int]

    @classmethod
    def of(cls, request: GenerationRequest | TokenizeRequest, chat: Chat) -> Self:
        images = chat.images or []
        emptied = [one._replace(source=one.source._replace(url="")) for one in images]
        return cls(
            replace(request, source=replace(chat, images=emptied)),
            [image.source.url for image in images],
            frozenset(at for at, image in enumerate(images) if image.is_from_tool),
        )


class JobBuilder:
    """Safe to call from several threads."""

    def __init__(
        self,
        config: PreprocessConfig,
        card: ModelCard,
        encoder: PromptEncoder,
        family: VisionFamily | None = None,
        before_slow_work: Callable[[str], None] = lambda field: None,
    ) -> None:
        """`before_slow_work` gets a field that can take long or crash, however short the body."""
        self._before_slow_work = before_slow_work
        self._config = config
        self._card = card
        self._encoder = encoder
        self._family = family
        self._chats = Chats(config, card, encoder, family)
        self._constraints = ConstraintBuilder(config, card, encoder, before_slow_work)
        self._defaults = card.defaults.model_dump(exclude_unset=True, exclude={"max_new_tokens"})

    def generation(
        self, request: GenerationRequest, limits: EngineLimits, image_sizes: ImageSizes = ()
    ) -> Job | AwaitingImages:
        chat, may_choose = request.chat, self._config.enable_auto_tool_choice
        if chat and chat.tools and chat.tool_mode == "auto" and not may_choose:
            raise invalid("tool_choice", "may not be auto, as enable_auto_tool_choice is off")
        request.settle(self._defaults)
        if isinstance(source := request.source, Prompts):
            return self._completion(request, source, limits)
        self._check_choices(request.n)
        with _blaming("messages", limits.max_model_len, request.least_output):
            return self._chat(request, self._chats.read(source), limits, image_sizes)

    def embedding(self, request: EmbeddingRequest | ScoreRequest) -> EmbeddingJob:
        if isinstance(request, ScoreRequest):
            pairs = PairJobs(self._config, self._card, self._encoder, self._before_slow_work)
            return pairs.job(request)
        return embedding_job(request, self._config, self._card, self._encoder)

    def tokenize(
        self, request: TokenizeRequest, context: int, image_sizes: ImageSizes = ()
    ) -> Tokens | AwaitingImages:
        source, skips = request.source, self._defaults.get("skip_special_tokens", True)
        with _blaming("prompt" if isinstance(source, Prompts) else "messages", context, 0):
            if isinstance(source, Prompts):
                tokens = self._encoder.tokenize(source.each[0], source.add_special_tokens)
            elif (chat := self._chats.read(source)).images and not image_sizes:
                return AwaitingImages.of(request, chat)
            elif (rendered := self._render(chat, request.has_format, skips, image_sizes)).images:
                tokens = self._expand_images(chat, rendered, image_sizes)[0].tolist()
            else:
                tokens = self._encoder.tokenize(rendered.text, rendered.add_special_tokens)
        spellings = self._encoder.spell(tokens) if request.with_spellings else None
        return Tokens(tokens, spellings, context)

    def detokenize(self, request: DetokenizeRequest) -> str:
        check_ids("tokens", request.token_ids, self._card)
        return self._encoder.decode(request.token_ids, skip_special_tokens=False)

    def _completion(self, request: GenerationRequest, given: Prompts, limits: EngineLimits) -> Job:
        if len(given.each) > self._config.max_prompts:
            raise invalid("prompt", f"is over the limit of {self._config.max_prompts} prompts")
        self._check_choices(len(given.each) * request.n)
        context, is_framed = limits.max_model_len, given.add_special_tokens
        encoded = (self._encode(request, one, is_framed, context) for one in given.each)
        with _blaming("prompt", context, request.least_output):
            return self._job(request, encoded, limits, _DEFAULT_COMPLETION_TOKENS)

    def _chat(
        self, request: GenerationRequest, chat: Chat, limits: EngineLimits, sizes: ImageSizes
    ) -> Job | AwaitingImages:
        if chat.images and request.sampling.truncate_prompt_tokens:
            raise invalid("truncate_prompt_tokens", "is not supported with images")
        if chat.images and not sizes:
            return AwaitingImages.of(request, chat)
        has_format = request.output_format.wanted is not None
        skips = request.sampling.skip_special_tokens
        rendered, positions = self._render(chat, has_format, skips, sizes), None
        if rendered.images:
            prompt, positions = self._expand_images(chat, rendered, sizes)
        else:
            text, is_framed = rendered.text, rendered.add_special_tokens
            prompt, _ = self._encode(request, text, is_framed, limits.max_model_len)
        default = self._card.defaults.max_new_tokens or self._card.max_model_len
        markup = self._chats.markup(chat, request.output_format, rendered)
        job = self._job(request, [(prompt, rendered.begun)], limits, default, markup)
        if positions is None:
            return job
        return replace(job, prompts=[replace(job.prompts[0], image_positions=positions)])

    def _render(self, chat: Chat, has_format: bool, skips: bool, sizes: ImageSizes) -> Rendered:
        rendered = self._chats.render(chat, has_format, skips, sizes)
        if is_escaped(rendered.text):
            self._before_slow_work("messages")
        return rendered

    def _expand_images(self, chat: Chat, rendered: Rendered, sizes: ImageSizes) -> Expanded:
        assert self._family is not None, "no other model's chat has images"
        self._before_slow_work("messages")
        usual = self._chats.image_options(chat)
        low = self._family.in_low_detail(usual)
        shown = zip(rendered.images, filter(None, sizes), strict=True)
        wanted = [(size, low if image.source.is_low_detail else usual) for image, size in shown]
        return self._family.expand(rendered.text, wanted, rendered.add_special_tokens)

    def _encode(
        self, request: GenerationRequest, prompt: Any, special_tokens: bool, context: int
    ) -> _Encoded:
        keep = request.sampling.truncate_prompt_tokens
        if keep == -1:
            keep = max(context - request.least_output, 1)
        if keep and keep > context:
            raise invalid("truncate_prompt_tokens", f"is over {context}, the context")
        from_start = request.sampling.truncation_side == "right"
        if isinstance(prompt, str):
            enough = self._encoder.enough_of(prompt, keep, from_start)
            whole = self._encoder.from_text(enough, special_tokens)
        else:
            whole = self._encoder.from_ids(prompt)
        token_ids = whole if not keep else whole[:keep] if from_start else whole[-keep:]
        if isinstance(prompt, str) and len(token_ids) == len(whole):
            return token_ids, prompt
        shown = token_ids[: self._card.max_model_len].tolist() if request.echo else []
        return token_ids, self._encoder.decode(shown, request.sampling.skip_special_tokens)

    def _check_choices(self, choices: int) -> None:
        if choices > self._config.max_choices:
            raise invalid("n", f"times the prompts is over the limit of {self._config.max_choices}")

    def _job(
        self,
        request: GenerationRequest,
        encoded: Iterable[_Encoded],
        limits: EngineLimits,
        default: int,
        markup: Markup | None = None,
    ) -> Job:
        config, card, settings = self._config, self._card, request.sampling
        field = "messages" if request.chat else "prompt"
        choice, wanted = self._constraints.choice_of(request), request.output_format.wanted
        if request.fits_max_tokens or (wanted and wanted.is_catalogue):
            default = card.max_model_len  # A catalogue lowers it to what its items need.
        # The engine always makes a token. The reply leaves it out if none was asked for.
        most = (
            max(default, settings.min_tokens) if request.max_tokens is None else request.max_tokens
        )
        sampling, scored = sampling_of(request, most or 1, config, card), 0
        prompts: list[Prompt] = []
        for token_ids, echo in encoded:
            room = limits.max_model_len - len(token_ids)
            if room < request.least_output:
                raise _too_long(
                    field, str(len(token_ids)), limits.max_model_len, request.least_output
                )
            if not prompts:
                constraint = self._constraints.of(request, markup or Markup(), token_ids)
                sampling = replace(sampling, constraint=constraint)
            if sampling.prompt_logprobs is not None:
                scored += len(token_ids) * (1 + sampling.prompt_logprobs) * request.n
            fitted = sampling if sampling.max_tokens <= room else replace(sampling, max_tokens=room)
            tail = self._encoder.tail(token_ids, settings.skip_special_tokens)
            prompt = Prompt(
                token_ids=token_ids, tail=tail, sampling=fitted, echo=echo if request.echo else ""
            )
            if request.with_prompt_text:
                skips = settings.skip_special_tokens and not request.chat
                prompt = replace(prompt, text=self._encoder.decode(token_ids.tolist(), skips))
            if request.search:
                prompt = as_search(prompt, request, config, limits)
            prompts.append(prompt)
        if scored > (limit := config.max_prompt_logprobs):
            problem = f"its tokens times n times (1 + top logprobs) are over the limit of {limit}"
            raise invalid(field, problem)
        # As in vLLM, a beam that ends with EOS names it as its stop_reason.
        silent_eos = not (settings.ignore_eos or request.search)
        has_logprobs = sampling.logprobs is not None and not request.search
        text = TextParams(
            stop=tuple(request.stop),
            hidden_in_stops=self._hidden_in_stops(request, sampling, markup or Markup()),
            include_stop_str_in_output=settings.include_stop_str_in_output,
            min_tokens=settings.min_tokens,
            skip_special_tokens=settings.skip_special_tokens,
            spaces_between_special_tokens=settings.spaces_between_special_tokens,
            eos_token_ids=card.eos_token_ids if silent_eos else (),
            markup=markup,
            logprobs=has_logprobs,
            delta_per_token=request.delta_per_token and bool(markup or has_logprobs),
        )
        job = Job(
            prompts=prompts,
            n=request.n,
            text=text,
            priority=settings.priority,
            salt=(settings.cache_salt or "").encode(),
            vocabulary=card.vocabulary,
            wanted_items=self._constraints.wanted_items(request, prompts[0].token_ids),
        )
        return with_catalogue(job, choice, self._constraints.speller) if choice else job

    def _hidden_in_stops(
        self, request: GenerationRequest, sampling: SamplingParams, markup: Markup
    ) -> dict[str, int]:
        settings = request.sampling
        unshown = () if settings.include_stop_str_in_output else sampling.stop_token_ids
        return {
            spelling: token
            for spelling, token in self._encoder.special_tokens_in(request.stop).items()
            if token in unshown or (settings.skip_special_tokens and token not in markup.tag_ids)
        }


@contextmanager
def _blaming(field: str, context: int, output: int) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        raise invalid(field, str(error)) from None
    except PromptTooLong as error:
        raise _too_long(field, f"at least {error.at_least}", context, output) from None


def _too_long(field: str, prompt_size: str, context: int, output: int) -> RequestError:
    before = (
        f"This model's maximum context length is {context} tokens. "
        f"The prompt has {prompt_size} tokens, and the output needs {output}. Shorten the "
    )
    error = blame_field(before, field, ", or lower the limit on output tokens.")
    error.overflow = prompt_size, context - output
    return error
