"""How each family of models spells its tool calls and its reasoning.

One description serves three uses: the parser reads it, the grammar enforces it, and a chat template
that drops earlier calls gets them written with it. The parser allows any white space between tags.
Only Harmony's headers vary too much for it, and `harmony.py` reads those.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """Arguments that are spelt one by one, and not as a JSON object."""

    # It has {key} and {value} in it.
    pair: str
    separator: str = ""
    # Whether a string stands as it is, up to the pair's end. Otherwise it has quotes.
    bare_strings: bool = True
    # If set, it stands on both sides of each string at any depth, and keys are bare at any depth.
    quote: str = ""

    @property
    def parts(self) -> tuple[str, str, str]:
        """What stands before the key, between it and the value, and after the value."""
        return _around(self.pair, "{key}", "{value}")

    def write(self, arguments: dict[str, Any]) -> str:
        before, between, after = self.parts
        return self.separator.join(
            f"{before}{key}{between}{self._value(value)}{after}" for key, value in arguments.items()
        )

    def _value(self, value: Any) -> str:
        if self.quote and isinstance(value, dict):
            return f"{{{self.write(value)}}}"
        if self.quote and isinstance(value, list):
            return f"[{self.separator.join(map(self._value, value))}]"
        if self.quote:
            return self.quote + value + self.quote if isinstance(value, str) else json_text(value)
        if not self.bare_strings:
            return repr(value)
        return value if isinstance(value, str) else json_text(value)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """A message's calls are: marker, opener, call, separator, call, ..., closer."""

    # The first is the one to write, and the others are read too. An empty one means that calls may
    # open a message with no marker.
    markers: tuple[str, ...]
    opener: str = ""
    # It has {name} and {arguments} in it.
    call: str
    separator: str
    closer: str = ""
    # Without pairs, the arguments are a JSON object.
    pairs: Pairs | None = None
    # A regex for what stands between name and arguments, if that varies.
    after_name: str | None = None
    # Whether a colon and the number of the call follow its name.
    numbered: bool = False
    # False if a call ends the model's turn.
    parallel: bool = True

    @property
    def parts(self) -> tuple[str, str, str]:
        """What stands before the name, between it and the arguments, and after those."""
        return _around(self.call, "{name}", "{arguments}")

    @property
    def texts(self) -> Iterator[str]:
        """All that it may have of a tokenizer's special tokens."""
        yield from (*self.markers, self.opener, self.call, self.separator, self.closer)
        yield self.pairs.pair + self.pairs.quote if self.pairs else ""
        yield (self.after_name or "").replace("\\", "")

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Each call is a name and its arguments. Those are a string only if they are broken."""
        before, between, after = self.parts
        written = (
            f"{before}{name}{f':{number}' * self.numbered}{between}{self._arguments(one)}{after}"
            for number, (name, one) in enumerate(calls)
        )
        return f"{self.markers[0]}{self.opener}{self.separator.join(written)}{self.closer}"

    def _arguments(self, arguments: Any) -> str:
        if self.pairs:
            return self.pairs.write(arguments if isinstance(arguments, dict) else {"_": arguments})
        return arguments if isinstance(arguments, str) else json_text(arguments)


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """A message may open with its reasoning, between these two."""

    opener: str
    closer: str
    # What must follow the closer, and what must then open an answer that is no call.
    gap: str = ""
    answer_opener: str = ""

    @property
    def texts(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.gap, self.answer_opener


def _around(spelling: str, first: str, second: str) -> tuple[str, str, str]:
    before, _, rest = spelling.partition(first)
    between, _, after = rest.partition(second)
    return before, between, after


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_JSON_CALL = '{"name": "{name}", "arguments": {arguments}}'
HERMES = CallFormat(
    markers=("<tool_call>",), call=f"\n{_JSON_CALL}\n</tool_call>", separator="\n<tool_call>"
)
_LLAMA = CallFormat(
    markers=("", "<|python_tag|>"),
    call='{"name": "{name}", "parameters": {arguments}}',
    separator="; ",
)
_GRANITE = CallFormat(
    markers=("<|tool_call|>", "<tool_call>", ""),
    opener="[",
    call=_JSON_CALL,
    separator=", ",
    closer="]",
)
_MISTRAL_LIST = replace(_GRANITE, markers=("[TOOL_CALLS]",))
_MISTRAL_ARGS = CallFormat(
    markers=("[TOOL_CALLS]",),
    call="{name}[ARGS]{arguments}",
    separator="[TOOL_CALLS]",
    after_name=r"(?:\[CALL_ID\]\w{1,64})?\[ARGS\]",
)
_QWEN_CODER = replace(
    HERMES,
    call="\n<function={name}>\n{arguments}</function>\n</tool_call>",
    pairs=Pairs(pair="<parameter={key}>\n{value}\n</parameter>\n"),
)
_GLM_45 = replace(
    HERMES,
    call="{name}\n{arguments}</tool_call>",
    pairs=Pairs(pair="<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
)
_GLM_47 = replace(
    HERMES,
    call="{name}{arguments}</tool_call>",
    separator="<tool_call>",
    pairs=Pairs(pair="<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
)
_DEEPSEEK_V3 = CallFormat(
    markers=("<｜tool▁calls▁begin｜>",),
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
    separator="\n",
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_V31 = replace(
    _DEEPSEEK_V3,
    call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",
    separator="",
)
_KIMI_K2 = CallFormat(
    markers=("<|tool_calls_section_begin|>",),
    call="<|tool_call_begin|>functions.{name}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>",
    separator="",
    closer="<|tool_calls_section_end|>",
    after_name=r"(?::\d{1,9})?\s{0,64}<\|tool_call_argument_begin\|>",
    numbered=True,
)
_GEMMA_4 = CallFormat(
    markers=("<|tool_call>",),
    call="call:{name}{{arguments}}<tool_call|>",
    separator="<|tool_call>",
    pairs=Pairs(pair="{key}:{value}", separator=",", bare_strings=False, quote='<|"|>'),
)
_PYTHONIC = CallFormat(
    markers=("",),
    opener="[",
    call="{name}({arguments})",
    separator=", ",
    closer="]",
    pairs=Pairs(pair="{key}={value}", separator=", ", bare_strings=False),
)
_LLAMA4_PYTHONIC = replace(_PYTHONIC, markers=("<|python_start|>", ""), closer="]<|python_end|>")
HARMONY_CALLS = CallFormat(
    markers=(
        "<|channel|>commentary to=functions.",
        "<|channel|>analysis to=functions.",
        "to=functions.",
    ),
    call="{name} <|constrain|>json<|message|>{arguments}",
    separator="<|call|><|start|>assistant<|channel|>commentary to=functions.",
    parallel=False,
)

# Under vLLM's names for them. Where a name has several, the chat template decides.
CALL_FORMATS: dict[str, tuple[CallFormat, ...]] = {
    "hermes": (HERMES,),
    "qwen3_json": (HERMES,),
    "granite4": (HERMES,),
    "llama3_json": (_LLAMA,),
    "llama4_json": (_LLAMA,),
    "granite": (_GRANITE,),
    "phi4_mini_json": (replace(_GRANITE, markers=("functools",)),),
    "nemotron_json": (replace(_GRANITE, markers=("<TOOLCALL>",), closer="]</TOOLCALL>"),),
    "mistral": (_MISTRAL_LIST, _MISTRAL_ARGS),
    "qwen3_coder": (_QWEN_CODER,),
    "qwen3_xml": (_QWEN_CODER,),
    "glm45": (_GLM_45, _GLM_47),
    "glm47": (_GLM_47, _GLM_45),
    "deepseek_v3": (_DEEPSEEK_V3,),
    "deepseek_v31": (_DEEPSEEK_V31,),
    "kimi_k2": (_KIMI_K2,),
    "gemma4": (_GEMMA_4,),
    "pythonic": (_PYTHONIC,),
    "llama4_pythonic": (_LLAMA4_PYTHONIC,),
    "openai": (HARMONY_CALLS,),
}

THINK = ReasoningFormat(opener="<think>", closer="</think>")
HARMONY_REASONING = ReasoningFormat(
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    gap="<|start|>assistant",
    answer_opener="<|channel|>final<|message|>",
)
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "olmo3"), THINK),
    **dict.fromkeys(("kimi_k2", "nano_v3", "nemotron_v3"), THINK),
    "gemma4": ReasoningFormat(opener="<|channel>thought\n", closer="<channel|>"),
    "mistral": ReasoningFormat(opener="[THINK]", closer="[/THINK]"),
    "seed_oss": ReasoningFormat(opener="<seed:think>", closer="</seed:think>"),
    "granite": ReasoningFormat(opener="Here is my thought process:", closer="Here is my response:"),
    "openai_gptoss": HARMONY_REASONING,
}
