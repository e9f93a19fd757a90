"""Learns what a chat template can do, by rendering made-up chats and looking for their words."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any

from preprocess.chat.messages import Message, text_part
from preprocess.prompts import PromptError

# From messages and the template's variables to a prompt. It raises PromptError if they are refused.
Render = Callable[[list[Message], dict[str, Any]], str]

PROBE_CALL = "zq_lookup", {"zq_city": "zq_paris", "zq_days": 3}
_PARAMETERS = {"zq_city": {"type": "string"}, "zq_days": {"type": "integer"}}
_FUNCTION = {"name": "zq_listed", "parameters": {"type": "object", "properties": _PARAMETERS}}
PROBE_TOOLS = [{"type": "function", "function": _FUNCTION | {"description": "zq_described"}}]
_WORDS = "zq_first", "zq_second", "zq_third", "zq_fourth"


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a template keeps. The defaults are those of one that has only turns that alternate."""

    system: bool = False
    # Also when the last turn is not the user's. Mistral's writes it into that turn.
    system_at_any_end: bool = False
    system_in_parts: bool = False
    later_system: bool = False
    developer: bool = False
    # Two turns of one role in a row, and a first turn that is the assistant's.
    any_order: bool = False
    documents: bool = False
    tools: bool = False
    tools_need_descriptions: bool = False
    calls: bool = False
    arguments_as_text: bool = False
    # Whether it takes a call's id only if that has nine letters and digits, as Mistral's does.
    short_ids: bool = False
    parallel_calls: bool = False
    text_beside_calls: bool = False
    results: bool = False
    # Whether nothing in the prompt tells a result from what the user said.
    results_unmarked: bool = False


def turn(role: str, *texts: str, **fields: Any) -> Message:
    return {"role": role, "content": list(map(text_part, texts or [""]))} | fields


class Prober:
    def __init__(self, render: Render, with_tools: bool) -> None:
        """A template may treat a whole chat differently once there are tools."""
        self._render = render
        self._variables = {"tools": PROBE_TOOLS} if with_tools else {}
        self._arguments_as_text, self._id_prefix = False, "call_probe_"

    def render(self, *messages: Message, **variables: Any) -> str:
        """Empty if the template refuses."""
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
                "id": f"{self._id_prefix}{number}",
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

    def traits(self) -> Traits:
        first, second, third, fourth = _WORDS
        user, answer, asked_again = (
            turn("user", first),
            turn("assistant", second),
            turn("user", third),
        )
        system = turn("system", fourth)
        has_tools = bool(self._variables) and "zq_listed" in self.render(user)
        calls = self._find_how_it_takes_calls(user)
        # Many templates write any role's name into the prompt, though the model knows only three.
        echoes_roles = self.keeps_role("zq_role")
        undescribed = [{"type": "function", "function": _FUNCTION}]
        calling, result = self.calling(PROBE_CALL[0])
        return Traits(
            system=self._keeps(system, user, also="zq_listed" if has_tools else ""),
            system_at_any_end=self._keeps(system, user, answer),
            system_in_parts=self._keeps(turn("system", third, fourth), user),
            later_system=self._keeps(user, answer, system, asked_again),
            developer=not echoes_roles and self._keeps(turn("developer", fourth), user),
            any_order=self._keeps(turn("assistant", fourth), answer, user, asked_again),
            documents="zq_text" in self.render(user, documents=[{"title": "", "text": "zq_text"}]),
            tools=has_tools,
            tools_need_descriptions=has_tools and not self.render(user, tools=undescribed),
            calls=calls,
            arguments_as_text=self._arguments_as_text,
            short_ids=calls and len(self._id_prefix) == 8,
            parallel_calls=self._keeps(user, *self.calling("zq_one", "zq_two"), also="zq_two"),
            text_beside_calls=self._keeps(
                user,
                *self.calling("zq_one", text=third),
                *self.calling("zq_two", text=fourth),
                answer,
            ),
            results=(calls or has_tools or not echoes_roles) and self._keeps(user, calling, result),
            results_unmarked=self.render(user, calling, result)
            == self.render(user, calling, result | {"role": "user"}),
        )

    def _find_how_it_takes_calls(self, user: Message) -> bool:
        for id_prefix, as_text in product(("call_probe_", "probe000"), (False, True)):
            self._id_prefix, self._arguments_as_text = id_prefix, as_text
            text = self.render(user, *self.calling(PROBE_CALL[0]))
            # A template that prints a dict as it is gives Python's quotes, and not JSON.
            if PROBE_CALL[0] in text and "zq_paris" in text and "{'zq_city': 'zq_" not in text:
                return True
        self._arguments_as_text = False
        return False

    def _keeps(self, *messages: Message, also: str = "") -> bool:
        text = self.render(*messages)
        words = (part["text"] for message in messages for part in message["content"])
        return bool(text) and all(word in text for word in (*words, also))
