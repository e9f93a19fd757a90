"""Checks the config's keys for chats when the app is built, so that no replica fails on them."""

from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_template_utils import render_jinja_template

from deployments.config import Config
from engine.config import StartupError
from engine.models.checkpoints.files import one_line
from postprocess.markup.formats import CALL_FORMATS, REASONING_FORMATS
from preprocess.prompts import RESERVED_TEMPLATE_VARIABLES


def read_chat_template(config: Config) -> str | None:
    """The text of the template that the config names, if it names one."""
    if (source := config.chat_template) is None:
        return None
    try:
        text = source if "{{" in source or "{%" in source else Path(source).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read chat_template: {one_line(error)}") from error
    # Only its syntax is at stake here. What it refuses to render is found by probing.
    try:
        render_jinja_template([], chat_template=text)
    except TemplateSyntaxError as error:
        raise StartupError(f"chat_template, line {error.lineno}: {error.message}") from error
    return text


def uses_response_template(config: Config) -> bool:
    """A parser that the config names takes its place."""
    parsers = config.tool_call_parser, config.reasoning_parser
    return "hf" in parsers or parsers == ("auto", "auto")


def check_chat_settings(config: Config, response_template: Any) -> None:
    for key, known in (
        ("tool_call_parser", ["auto", "hf", *CALL_FORMATS]),
        ("reasoning_parser", ["auto", "hf", "none", *REASONING_FORMATS]),
    ):
        if (name := getattr(config, key)) not in known:
            raise StartupError(f"{key} {name!r} is not supported; there are {', '.join(known)}")
        if name == "hf" and not response_template:
            raise StartupError(f"{key} is hf, but the tokenizer has no response_template")
    if reserved := RESERVED_TEMPLATE_VARIABLES & config.default_chat_template_kwargs.keys():
        raise StartupError(f"default_chat_template_kwargs may not set {min(reserved)}")
    if response_template and uses_response_template(config):
        try:
            ResponseParser(response_template, prefix="")
        except (ValueError, TypeError) as error:
            raise StartupError(
                f"cannot use the tokenizer's response_template: {one_line(error)}; "
                "name a tool_call_parser to do without it"
            ) from error
