"""Learns what a chat template can do, by rendering made-up chats and looking for their words."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from preprocess.chat.messages import (
    REASONING_KEYS,
    USUAL_ROLES,
    Message,
    stand_in_for,
    text_part,
    with_commentary,
    with_one_text,
)
from preprocess.prompts import PromptError

# From messages and the template's variables to a prompt. It raises PromptError if they are refused.
Render = Callable[[list[Message], dict[str, Any]], str]

PROBE_CALL = "zq_lookup", {"zq_city": "zq_paris", "zq_days": 3}
_PARAMETERS = {"zq_city": {"type": "string"}, "zq_days": {"type": "integer"}}
_FUNCTION = {"name": "zq_listed", "parameters": {"type": "object", "properties": _PARAMETERS}}
PROBE_TOOLS = [{"type": "function", "function": _FUNCTION | {"description": "zq_described"}}]
# Kimi's template writes such an id in place of the call's name.
NAMING_ID = "functions.{name}:{number}"
_USUAL_ID, _SHORT_ID = "call_probe_{number}", "probe000{number}"
_WORDS = "zq_first", "zq_second", "zq_third", "zq_fourth"


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What a template keeps. The defaults are those of one that has only turns that alternate."""

    system: bool = False
    # Whether it does so when the last turn is not the user's, into which Mistral's writes it.
    system_at_any_end: bool = False
    system_in_parts: bool = False
    # Whether it keeps one beside another. R1-Distill's keeps only the last.
    later_system: bool = False
    developer: bool = False
    # Two turns of one role in a row, and a first turn that is the assistant's.
    any_order: bool = False
    # The keys that it shows of a document. None is all of them.
    document_keys: tuple[str, ...] | None = ()
    tools: bool = False
    tools_need_descriptions: bool = False
    calls: bool = False
    arguments_as_text: bool = False
    # Whether it takes a call's id only if that has nine letters and digits, as Mistral's does.
    short_ids: bool = False
    parallel_calls: bool = False
    text_beside_calls: bool = False
    # Whether such text can be written as `with_commentary` does.
    commentary: bool = False
    # Whether a user's turn makes it drop the reasoning of the calls before.
    user_ends_reasoning: bool = False
    results: bool = False
    # Whether nothing in the prompt tells a result from what the user said.
    results_unmarked: bool = False

    @property
    def documents(self) -> bool:
        return self.document_keys is None or "text" in self.document_keys


def turn(role: str, *texts: str, **fields: Any) -> Message:
    return {"role": role, "content": list(map(text_part, texts or [""]))} | fields


def roles_read_as_parts(render: Render) -> tuple[str, ...]:
    """Llama Guard's template finds no text in content that is a string."""
    prober = Prober(render, with_tools=False)
    system, user, answer = map(turn, ("system", "user", "assistant"), _WORDS)

    def words_kept(roles: tuple[str, ...]) -> int:
        chats = [user], [user, answer], [system, user]
        texts = (prober.render(*(with_one_text(one, roles) for one in chat)) for chat in chats)
        # A template that wants a string may print a list of parts as it is.
        return sum(word in text and f"'{word}'}}" not in text for text in texts for word in _WORDS)

    return max((), USUAL_ROLES, ("user", "assistant"), ("user",), key=words_kept)


class Prober:
    def __init__(self, render: Render, with_tools: bool) -> None:
        """A template may treat a whole chat differently once there are tools."""
        self._render = render
        self._variables = {"tools": PROBE_TOOLS} if with_tools else {}
        self._arguments_as_text, self._id = False, _USUAL_ID

    def render(self, *messages: Message, **variables: Any) -> str:
        """Gives an empty text if the template refuses."""
        try:
            return self._render(list(messages), self._variables | variables)
        except PromptError:
            return ""

    def keeps_role(self, role: str) -> bool:
        return self._keeps(turn("user", _WORDS[0]), turn(role, _WORDS[1]))

    def calling(self, *names: str, text: str = "") -> list[Message]:
        """An assistant's turn that calls these tools, and then their results."""
        arguments = json.dumps(PROBE_CALL[1]) if self._arguments_as_text else PROBE_CALL[1]
        calls = [
            {
                "id": self._id.format(name=name, number=number),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
            for number, name in enumerate(names)
        ]
        results = (
            turn("tool", f"zq_result_{number}", tool_call_id=call["id"], name=name)
            for number, (call, name) in enumerate(zip(calls, names, strict=True))
        )
        return [turn("assistant", text, tool_calls=calls), *results]

    def traits(self) -> TemplateTraits:
        first, second, third, fourth = _WORDS
        user, answer = turn("user", first), turn("assistant", second)
        asked_again, system = turn("user", third), turn("system", fourth)
        listing = self.render(user)
        has_tools = bool(self._variables) and "zq_listed" in listing and "zq_described" in listing
        calls = self._find_how_it_takes_calls(user)
        # Many templates write any role's name into the prompt, though the model knows only three.
        echoes_roles = self.keeps_role("zq_role")
        undescribed = [{"type": "function", "function": _FUNCTION}]
        calling, result = self.calling(PROBE_CALL[0])
        reasoning = user, calling | dict.fromkeys(REASONING_KEYS, "zq_thought"), result
        aside = turn("assistant", tool_calls=[stand_in_for(third)])
        return TemplateTraits(
            system=self._keeps(system, user, also="zq_listed" if has_tools else ""),
            system_at_any_end=self._keeps(system, user, answer),
            system_in_parts=self._keeps(turn("system", third, fourth), user),
            later_system=self._keeps(user, answer, system, asked_again)
            and self._keeps(turn("system", third), turn("system", second), user, system),
            developer=not echoes_roles and self._keeps(turn("developer", fourth), user),
            any_order=self._keeps(turn("assistant", fourth), answer, user, asked_again),
            document_keys=self._find_document_keys(user),
            tools=has_tools,
            tools_need_descriptions=has_tools and not self.render(user, tools=undescribed),
            calls=calls,
            arguments_as_text=self._arguments_as_text,
            short_ids=calls and self._id == _SHORT_ID,
            parallel_calls=self._keeps(user, *self.calling("zq_one", "zq_two"), also="zq_two"),
            text_beside_calls=self._keeps(
                user,
                *self.calling("zq_one", text=third),
                *self.calling("zq_two", text=fourth),
                answer,
            )
            # Gemma 4's puts the text after the results, and ends the model's turn there.
            and third
            in self.render(user, *self.calling("zq_one", text=third)).partition("zq_result")[0],
            commentary=third in with_commentary(self.render(user, aside, calling, result)),
            user_ends_reasoning="zq_thought" in self.render(*reasoning)
            and "zq_thought" not in self.render(*reasoning, asked_again),
            results=(calls or has_tools or not echoes_roles) and self._keeps(user, calling, result),
            results_unmarked=self.render(user, calling, result)
            == self.render(user, calling, result | {"role": "user"}),
        )

    def _find_document_keys(self, user: Message) -> tuple[str, ...] | None:
        document = {key: f"zq_{key}_value" for key in ("doc_id", "title", "text", "any_other")}
        text = self.render(user, documents=[document])
        shown = tuple(key for key, value in document.items() if value in text)
        return None if len(shown) == len(document) else shown

    def _find_how_it_takes_calls(self, user: Message) -> bool:
        for style, as_text in product((_USUAL_ID, _SHORT_ID, NAMING_ID), (False, True)):
            self._id, self._arguments_as_text = style, as_text
            text = self.render(user, *self.calling(PROBE_CALL[0]))
            # A template that prints a dict as it is gives Python's quotes, and not JSON.
            if (
                PROBE_CALL[0] in text.partition("zq_paris")[0]
                and "zq_paris" in text
                and "{'zq_city': 'zq_" not in text
            ):
                return True
        self._id, self._arguments_as_text = _USUAL_ID, False
        return False

    def _keeps(self, *messages: Message, also: str = "") -> bool:
        text = self.render(*messages)
        words = (part["text"] for message in messages for part in message["content"])
        return bool(text) and all(word in text for word in (*words, also))
