"""Rewrites what a template would drop or refuse as something that it keeps, mostly as text.

The prompt is then checked for all of the chat's text, as no probe foresees all that templates do.
"""

import re
import secrets
from collections.abc import Callable, Container, Iterator
from hashlib import blake2b
from itertools import count, groupby
from typing import Any, NamedTuple

from postprocess.markup.formats import CallFormat, json_text
from preprocess.chat.messages import (
    REASONING_KEYS,
    USUAL_ROLES,
    Message,
    Parts,
    stand_in_for,
    text_of,
    text_part,
)
from preprocess.chat.probing import NAMING_ID, TemplateTraits, turn
from preprocess.prompts import PromptError
from preprocess.special_text import SpecialText, unescaped

_TOOLS = "You can call these functions:\n<tools>\n{}\n</tools>"
_HOW_TO_CALL = "To call a function, write its name and arguments like this:\n{}"
_SAMPLE_CALL = "the_name", {"a_parameter": "its value"}
_DOCUMENTS = "Answer from these documents:\n<documents>\n{}\n</documents>"
# This is random, so that no chat has it. Letters and digits pass through any template unchanged.
_LABEL = secrets.token_hex(8)


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]]
    documents: list[dict[str, Any]]


def fit(
    chat: Conversation,
    traits: TemplateTraits,
    call_format: CallFormat,
    explain_beside_system: bool = False,
) -> Conversation:
    """Tools and documents are left in the result only if the template is to render them.

    `explain_beside_system` is for a template whose own system text is what says how to call.
    """
    messages = chat.messages
    if not traits.developer:
        messages = [
            _as_role(one, "system") if one["role"] == "developer" else one for one in messages
        ]
    if traits.user_ends_reasoning and not traits.later_system:
        messages = list(_with_system_in_results(messages))
    additions = []
    if chat.documents and not traits.documents:
        additions.append(_DOCUMENTS.format("\n".join(map(json_text, chat.documents))))
    if chat.tools and not traits.tools:
        additions.append(
            _TOOLS.format("\n".join(json_text(tool["function"]) for tool in chat.tools))
        )
    replaces_system = bool(additions) or _is_system(messages[0])
    if chat.tools and (not traits.tools or (explain_beside_system and replaces_system)):
        additions.append(_HOW_TO_CALL.format(call_format.write([_SAMPLE_CALL])))

    messages = _fit_system(list(_fit_calls(messages, traits, call_format)), traits, additions)
    tools = chat.tools if traits.tools else []
    if traits.tools_need_descriptions:
        tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
    return Conversation(
        messages if traits.any_order else _alternating(messages),
        tools,
        [_fit_document(one, traits) for one in chat.documents] if traits.documents else [],
    )


def _fit_document(document: dict[str, Any], traits: TemplateTraits) -> dict[str, Any]:
    shown = traits.document_keys or document
    lines = [
        f"{key}: {value if isinstance(value, str) else json_text(value)}"
        for key, value in document.items()
        if key not in shown and value not in (None, "")
    ]
    return document | {"text": "\n".join([*lines, document["text"]])}


def _with_system_in_results(messages: list[Message]) -> Iterator[Message]:
    """System text that stands next to results follows the last, and is no turn of the user's."""
    for _, group in groupby(messages, lambda one: _is_system(one) or one["role"] == "tool"):
        run = list(group)
        if not (results := [one for one in run if one["role"] == "tool"]):
            yield from run
            continue
        notes = [_tagged(one, "system") for one in run if _is_system(one)]
        yield from (*results[:-1], _merged([results[-1], *notes]))


def _fit_calls(
    messages: list[Message], traits: TemplateTraits, call_format: CallFormat
) -> Iterator[Message]:
    numbers = count()
    for message, results in _with_their_results(messages):
        calls = message.get("tool_calls", [])
        results = _named(results, calls)
        if call_format.numbered:
            calls, results = _with_naming_ids(calls, results, numbers)
        speaks = bool(text_of(message["content"]).strip())
        needs_own_turn = speaks and not traits.text_beside_calls
        if calls and traits.calls and (traits.any_order or not needs_own_turn):
            if needs_own_turn and traits.commentary:
                stand_in = stand_in_for(text_of(message["content"]))
                yield message | turn("assistant", tool_calls=[stand_in])
                message = turn("assistant")
            elif needs_own_turn:
                yield turn("assistant") | {"content": message["content"]}
                message = message | {"content": [text_part("")]}
            for some_calls, own_results in _in_rounds(calls, results, traits.parallel_calls):
                yield message | {"tool_calls": [_fit_call(call, traits) for call in some_calls]}
                yield from _fit_results(own_results, traits)
                message = turn("assistant")
            continue
        if calls:
            written = call_format.write([tuple(call["function"].values()) for call in calls])
            message = {key: value for key, value in message.items() if key != "tool_calls"}
            message["content"] = _joined(message["content"], [text_part(written)], "\n")
        yield from _fit_results([message], traits) if message["role"] == "tool" else [message]
        yield from _fit_results(results, traits)


def _with_their_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    groups: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _named(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    """Orders them as their calls, since that is all that most prompts say of which is whose."""
    numbers = {str(call.get("id")): number for number, call in enumerate(calls) if "id" in call}
    found = [numbers.get(str(result.get("tool_call_id"))) for result in results]
    if None in found:
        return results
    ordered = sorted(zip(found, results, strict=True), key=lambda pair: pair[0] or 0)
    return [{"name": calls[at or 0]["function"]["name"]} | result for at, result in ordered]


def _with_naming_ids(
    calls: list[dict[str, Any]], results: list[Message], numbers: Iterator[int]
) -> tuple[list[dict[str, Any]], list[Message]]:
    new = [NAMING_ID.format(name=one["function"]["name"], number=next(numbers)) for one in calls]
    by_old = {str(call.get("id")): one for call, one in zip(calls, new, strict=True)}
    return (
        [call | {"id": one} for call, one in zip(calls, new, strict=True)],
        [
            one | {"tool_call_id": by_old.get(old := str(one.get("tool_call_id")), old)}
            for one in results
        ],
    )


def _in_rounds(
    calls: list[dict[str, Any]], results: list[Message], parallel: bool
) -> list[tuple[list[dict[str, Any]], list[Message]]]:
    if parallel:
        return [(calls, results)]
    last = len(calls) - 1
    return [([call], results[at : None if at == last else at + 1]) for at, call in enumerate(calls)]


def _fit_call(call: dict[str, Any], traits: TemplateTraits) -> dict[str, Any]:
    function = call["function"]
    if traits.arguments_as_text and not isinstance(function["arguments"], str):
        call = call | {"function": function | {"arguments": json_text(function["arguments"])}}
    return call | {"id": _short_id(call.get("id"))} if traits.short_ids else call


def _fit_results(results: list[Message], traits: TemplateTraits) -> list[Message]:
    if traits.results:
        if traits.results_unmarked:
            results = list(map(_labelled, results))
        if traits.short_ids:
            return [one | {"tool_call_id": _short_id(one.get("tool_call_id"))} for one in results]
        return results
    if not results:
        return []
    return [_merged([_tagged(one, "tool_response") for one in results], "\n")]


def _tagged(message: Message, tag: str) -> Message:
    """Makes a user's turn of its content, between tags."""
    opened = _joined([text_part(f"<{tag}>\n")], message["content"], "")
    return turn("user") | {"content": _joined(opened, [text_part(f"\n</{tag}>")], "")}


def _labelled(result: Message) -> Message:
    """SmolLM3 takes a bare result for a new question, and calls its tool again."""
    label = text_part(f"Result of {result.get('name') or 'the call'}:")
    return result | {"content": _joined([label], result["content"], "\n")}


def _fit_system(
    messages: list[Message], traits: TemplateTraits, additions: list[str]
) -> list[Message]:
    leading = next((at for at, one in enumerate(messages) if not _is_system(one)), len(messages))
    opening, rest = messages[:leading], messages[leading:]
    if not traits.later_system:
        rest = [_as_role(one, "user") if _is_system(one) else one for one in rest]
    if additions:
        opening = [*opening, turn("system", "\n\n".join(additions))]
    if not opening:
        return rest
    if additions or not traits.later_system:
        opening = [_merged(opening)]
    if not traits.system_in_parts and all("text" in part for part in opening[0]["content"]):
        opening[0] = opening[0] | {"content": [text_part(text_of(opening[0]["content"]))]}
    if traits.system and (traits.system_at_any_end or messages[-1]["role"] == "user"):
        return [*opening, *rest]
    first_user = rest[:1] if rest and rest[0]["role"] == "user" else []
    return [_as_role(_merged([*opening, *first_user]), "user"), *rest[len(first_user) :]]


def _alternating(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        if message["role"] not in USUAL_ROLES:
            message = _as_role(message, "user")
        last = runs[-1][-1] if runs else {}
        joins = message["role"] in ("user", "assistant") and message["role"] == last.get("role")
        if joins and "tool_calls" not in message and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    merged = list(map(_merged, runs))
    start = int(_is_system(merged[0]))
    if [message["role"] for message in merged[start : start + 1]] != ["user"]:
        merged.insert(start, turn("user"))
    return merged


def _merged(messages: list[Message], gap: str = "\n\n") -> Message:
    """Joins their content in one message, which keeps the last one's reasoning."""
    if len(messages) == 1:
        return messages[0]
    parts: Parts = []
    run: list[str] = []
    for message in messages:
        if all("text" in part for part in message["content"]):
            run += filter(None, [text_of(message["content"])])
        else:
            parts += _joined([text_part(gap.join(run))], message["content"], gap)
            run = []
    parts = _joined(parts, [text_part(gap.join(run))], gap)
    reasoning = {key: messages[-1][key] for key in REASONING_KEYS if key in messages[-1]}
    return messages[0] | reasoning | {"content": parts}


def _joined(first: Parts, second: Parts, gap: str) -> Parts:
    """Text that meets becomes one part, since a template may trim each part or take only one."""
    if not (first and "text" in first[-1] and "text" in second[0]):
        return [*first, *second]
    seam = gap.join(filter(None, (first[-1]["text"], second[0]["text"])))
    return [*first[:-1], text_part(seam), *second[1:]]


def _is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def _as_role(message: Message, role: str) -> Message:
    return message | {"role": role}


def _short_id(call_id: Any) -> str:
    if isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum():
        return call_id
    return blake2b(str(call_id).encode()).hexdigest()[:9]


def render_whole(
    render: Callable[[Conversation], str],
    chat: Conversation,
    special_text: SpecialText,
    turn_markers: Container[str],
) -> str:
    """Raises PromptError if the template drops a text, or makes one of these markers of it."""
    prompt = render(chat)
    # A template drops all of its tools or none. It may quote a description, but not these letters.
    for function in (tool["function"] for tool in chat.tools[-1:]):
        plain = re.split(r"[^\w ]", function.get("description", ""), maxsplit=1, flags=re.ASCII)[0]
        if function["name"] not in prompt or plain.strip() not in prompt:
            raise PromptError("the chat template leaves out the tools")
    if _has_in_order(prompt, chat.messages):
        return prompt

    # It may only have moved or quoted a text. Labels at the ends of each show whether that is so.
    texts: list[str] = []
    messages = [_with_labels(message, texts, special_text) for message in chat.messages]
    labelled = render(chat._replace(messages=messages))
    found = set(map(int, re.findall(rf"{_LABEL}(\d+)x", labelled)))
    for number, text in enumerate(texts):
        if number not in found:
            raise PromptError(f"the chat template leaves out the text {unescaped(text)[:40]!r}")
    made, written = (
        sum(token in turn_markers for token in special_text.tokens_in(one))
        for one in (prompt, labelled)
    )
    if made > written:
        raise PromptError("the chat template edits a text, and so makes a special token of it")
    return prompt


def _has_in_order(prompt: str, messages: list[Message]) -> bool:
    at = 0
    for text in (part.get("text", "").strip() for one in messages for part in one["content"]):
        if (at := prompt.find(text, at)) < 0:
            return False
        at += len(text)
    return True


def _with_labels(message: Message, texts: list[str], special_text: SpecialText) -> Message:
    """Adds to `texts` the text that each new label stands for."""

    def label(text: str) -> str:
        texts.append(text)
        return f"{_LABEL}{len(texts) - 1}x"

    def labelled(text: str) -> str:
        # An answer may start with its reasoning, which is the template's to drop.
        if message["role"] == "assistant":
            return text + label(text)
        return label(text) + special_text.without_initials(text) + label(text)

    parts = [
        text_part(labelled(part["text"])) if part.get("text", "").strip() else part
        for part in message["content"]
    ]
    return message | {"content": parts}
