"""Every kind of structured output, and enforced tool calls, as one grammar for llguidance."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import orjson
from llguidance import LLMatcher, LLParserLimits, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from deployments.api.structures import Function, StructuralTag, StructuredOutputs
from postprocess.markup import calls, reasoning
from postprocess.messages import CallFormat

# Given free white space, a model may write nothing else until max_tokens.
_JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANYTHING = "/(?s:.*)/"


class GrammarError(ValueError):
    pass


class GrammarWriter:
    """Each method adds what it needs, and returns an expression in Lark's syntax."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._parts: list[dict[str, Any]] = []

    def structured(self, wanted: StructuredOutputs) -> str:
        if wanted.regex is not None:
            return self._part(lark_grammar=f"start: /{regex_to_lark(wanted.regex, 'd')}/")
        if wanted.grammar is not None:
            try:
                return self._part(lark_grammar=any_to_lark(wanted.grammar))
            except Exception as error:  # the converter raises plain Exceptions
                raise GrammarError(f"is neither Lark nor GBNF: {error!s:.200}") from None
        if wanted.structural_tag is not None:
            return self._tagged(wanted.structural_tag)
        return self._json({"type": "object"} if wanted.json_object else wanted.json_schema)

    def calls(self, tools: Sequence[Function], form: CallFormat, several: bool) -> str:
        tagged = form == "hermes"
        call = f"{_literal(calls.OPENER) if tagged else ''} {self._call(tools, form)}"
        separator = _literal("\n" if tagged else "; ")
        return f"{call} ({separator} {call})*" if several else call

    def prose_or_calls(self, tools: Sequence[Function], form: CallFormat) -> str:
        if form == "hermes":
            return f"({self._until(calls.OPENER)} {self._call(tools, form)})* {_ANYTHING}"
        return rf"{self.calls(tools, form, several=True)} | /\s*[^{{\s](?s:.*)/"

    def after_thinking(self, begun: bool, answer: str) -> str:
        thought = rf"{self._until(reasoning.CLOSER)} /\n\n?/?"
        return (
            f"{thought} ({answer})"
            if begun
            else f"({_literal(reasoning.OPENER)} {thought})? ({answer})"
        )

    def finish(self, start: str, max_bytes: int) -> str:
        # The engine has no tokenizer, so the model chooses how to spell fixed text.
        lark = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules])
        grammar = json.dumps({"grammars": [{"name": "all", "lark_grammar": lark}, *self._parts]})
        if len(grammar) > max_bytes:
            raise GrammarError(f"is over the limit of {max_bytes} bytes")
        if problem := _problem_with(grammar):
            raise GrammarError(f"cannot be compiled: {' '.join(problem.split()):.300}")
        return grammar

    def _call(self, tools: Sequence[Function], form: CallFormat) -> str:
        """From after any opening tag."""
        start, key, end = (
            ("\n", "arguments", f"\n{calls.CLOSER}") if form == "hermes" else ("", "parameters", "")
        )
        options = []
        for tool in tools:
            head = _literal(f'{start}{{"name": "{tool.name}", "{key}": ')
            schema = tool.parameters or {"additionalProperties": False}
            options.append(
                f"{head} {self._json({'type': 'object'} | schema)} {_literal('}' + end)}"
            )
        return self._rule(" | ".join(options))

    def _tagged(self, tag: StructuralTag) -> str:
        options = []
        for structure in tag.structures:
            begin = structure.begin
            if not (trigger := next((one for one in tag.triggers if begin.startswith(one)), "")):
                raise GrammarError(f"has no trigger for {begin!r:.50}")
            rest, body = _literal(begin.removeprefix(trigger)), self._json(structure.json_schema)
            options.append(f"{self._until(trigger)} {rest} {body} {_literal(structure.end)}")
        return f"({' | '.join(options)})* {_ANYTHING}"

    def _json(self, schema: Any) -> str:
        if isinstance(schema, str):
            try:
                schema = orjson.loads(schema)
            except orjson.JSONDecodeError as error:
                raise GrammarError(f"is not valid JSON: {error}") from None
        if not isinstance(schema, dict):
            raise GrammarError("needs a schema that is a JSON object")
        return self._part(json_schema=schema | {"x-guidance": _JSON_LAYOUT})

    def _until(self, text: str) -> str:
        return self._rule(f"{_ANYTHING} {_literal(text)}", "[lazy]")

    def _rule(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def _part(self, **source: Any) -> str:
        """A grammar of its own, so that the client's names and text never meet ours."""
        name = f"part_{len(self._parts)}"
        self._parts.append({"name": name} | source)
        return f"@{name}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


@lru_cache(64)
def _problem_with(grammar: str) -> str:
    return LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))
