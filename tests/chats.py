"""Chat templates for the tests, and a way from a chat to its prompt with no engine."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from deployments.config import Config
from engine.snapshot import EngineCapacity
from harness.models.text import SMOLLM
from tests.reading import Reading, setup_of, with_own_dialect

SMOLLM3, GRANITE = "HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct"
# Public checkpoints' templates, which are their makers' and so are not kept in this repository.
_PUBLIC = Path(__file__).parents[2] / "shared" / "templates"


def _calling(opening, call, separator, closing, extra=""):
    """A template of our own, which spells its calls as the given pieces of Jinja do."""
    return (
        "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}{% for one in messages %}" + extra
        + "{% if one.role in ('system', 'user', 'assistant', 'tool') %}"
        "{{ one.role | upper }}:\n{{ one.content }}{% if one.tool_calls %}" + opening
        + "{% for each in one.tool_calls %}{% set call = each.function %}" + call
        + "{% if not loop.last %}" + separator + "{% endif %}{% endfor %}" + closing
        + "{% endif %}{{ '\\nEND\\n' }}{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}{{ 'ASSISTANT:\\n' }}{% endif %}"
    )  # fmt: skip


_JSON = '{"name": "{{ call.name }}", "arguments": {{ call.arguments | tojson }}'
_NINE = "{% if each.id | length != 9 %}{{ raise_exception('ids have nine letters') }}{% endif %}"
_EACH_PAIR = "{% for key, value in call.arguments.items() %}"
_BARE = "{{ value if value is string else value | tojson }}"
OWN = {
    "hermes": _calling("", "<tool_call>\n" + _JSON + "}\n</tool_call>", "{{ '\\n' }}", ""),
    "llama": _calling("", _JSON.replace('"arguments"', '"parameters"') + "}", "; ", ""),
    "mistral-list": _calling(
        "[TOOL_CALLS] [", _NINE + _JSON + ', "id": "{{ each.id }}"}', ", ", "]"
    ),
    "nemotron": _calling("<TOOLCALL>[", _JSON + "}", ", ", "]</TOOLCALL>"),
    "mistral-args": _calling(
        "",
        "[TOOL_CALLS]{{ call.name }}[CALL_ID]{{ each.id }}[ARGS]{{ call.arguments | tojson }}",
        "",
        "",
    ),
    "deepseek-3.1": _calling(
        "<｜tool▁calls▁begin｜>",
        "<｜tool▁call▁begin｜>{{ call.name }}<｜tool▁sep｜>{{ call.arguments | tojson }}"
        "<｜tool▁call▁end｜>",
        "",
        "<｜tool▁calls▁end｜>",
    ),
    "glm-4.7": _calling(
        "",
        "<tool_call>{{ call.name }}" + _EACH_PAIR + "<arg_key>{{ key }}</arg_key><arg_value>"
        + _BARE + "</arg_value>{% endfor %}</tool_call>",
        "",
        "",
    ),
    "pythonic": _calling(
        "[",
        "{{ call.name }}(" + _EACH_PAIR + "{{ key }}={{ value | tojson }}"
        "{{ ', ' if not loop.last }}{% endfor %})",
        ", ",
        "]",
    ),
    "kimi-k2": _calling(
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>{{ each.id }}<|tool_call_argument_begin|>{{ call.arguments | tojson }}"
        "<|tool_call_end|>",
        "",
        "<|tool_calls_section_end|>",
    ),
    "gemma-4": (
        '{% macro spelt(x) %}{% if x is string %}<|"|>{{ x }}<|"|>{% elif x is mapping %}{{ "{" }}'
        "{% for key in x %}{{ key }}:{{ spelt(x[key]) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif x is sequence %}[{% for y in x %}{{ spelt(y) }}{{ ',' if not loop.last }}"
        "{% endfor %}]{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
    ) + _calling(
        "", "<|tool_call>call:{{ call.name }}{{ spelt(call.arguments) }}<tool_call|>", "", ""
    ),
    "unknown": _calling("", "CALL {{ call.name }} WITH {{ call.arguments | tojson }}", " AND ", ""),
    # As Mistral's, whose system text goes into the last turn, and only if that is the user's.
    "system-in-the-last-turn": (
        "{% for one in messages if one.role != 'system' %}[{{ one.role }}]"
        "{% if loop.last and one.role == 'user' and messages[0].role == 'system' %}"
        "{{ messages[0].content }} {% endif %}{{ one.content }}{% endfor %}"
    ),
    # As Llama Guard's, which finds no text in content that is a string.
    "parts": (
        "Judge this:{% for one in messages %}"
        "{% if (one.role == 'user') != (loop.index is odd) %}{{ raise_exception('take turns') }}"
        "{% endif %}{% for part in one.content if part.type == 'text' %}"
        "[{{ one.role }}]{{ part.text | trim }}{% endfor %}{% endfor %}[verdict]"
    ),
    # As R1-Distill's, which moves the last system message to the start, and drops the others.
    "last-system-only": (
        "{% for one in messages if one.role == 'system' %}{{ one.content if loop.last }}"
        "{% endfor %}{% for one in messages if one.role in ('user', 'assistant', 'tool') %}"
        "[{{ one.role }}]{{ one.content.split('</think>')[-1] if one.role == 'assistant' "
        "else one.content }}{% endfor %}"
    ),
    # As Phi-4-mini's: it has the word, but takes tools only from a key of the system message.
    "tools-in-a-message": (
        "{% for one in messages %}<|{{ one.role }}|>{{ one.content }}"
        "{% if one.role == 'system' and 'tools' in one %}<|tool|>{{ one.tools }}{% endif %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    ),
}  # fmt: skip
# It shows all that a chat has, and opens the answer's reasoning.
THINKING = OWN["hermes"].replace("{{ one.content }}", "({{ one.reasoning }}){{ one.content }}")
THINKING += "<think>{{ '</think>' if enable_thinking is false }}"
# The parser that each one's calls are for. "hermes" also stands for a template that has none.
PARSERS = {
    "hermes": "hermes",
    "llama": "llama3_json",
    "mistral-list": "mistral",
    "mistral-args": "mistral",
    "nemotron": "nemotron_json",
    "deepseek-3.1": "deepseek_v31",
    "glm-4.7": "glm47",
    "kimi-k2": "kimi_k2",
    "gemma-4": "gemma4",
    "pythonic": "pythonic",
    "unknown": "hermes",
    "tools-in-a-message": "hermes",
    "system-in-the-last-turn": "hermes",
    "parts": "hermes",
    "last-system-only": "hermes",
    SMOLLM: "hermes",
    SMOLLM3: "hermes",
    GRANITE: "granite",
    "deepseekv3.jinja": "deepseek_v3",
    "glm4moe.jinja": "glm45",
    "gptoss.jinja": "openai",
    **dict.fromkeys(["llama3_1.jinja", "llama3_2.jinja"], "llama3_json"),
    **dict.fromkeys(["qwen3_5_think.jinja", "qwen3_6.jinja"], "qwen3_coder"),
    **dict.fromkeys(["gemma.jinja", "gemma3.jinja", "phi3_5.jinja"], "hermes"),
    **dict.fromkeys(["qwen2_5.jinja", "qwen3.jinja", "qwen3_instruct_2507.jinja"], "hermes"),
}


@cache
def template(name):
    if name in OWN:
        return OWN[name]
    if not name.endswith(".jinja"):
        return AutoTokenizer.from_pretrained(name).chat_template
    if not (_PUBLIC / name).is_file():
        pytest.skip("the public templates are not beside this checkout")
    return (_PUBLIC / name).read_text()


@cache
def _smollm():
    return setup_of(Config(model=SMOLLM))


def jobs_with(source=None, kv_blocks=10_000, **keys):
    capacity = EngineCapacity(max_model_len=16 * kv_blocks, max_beams=1024, kv_blocks=kv_blocks)
    card = replace(_smollm().card, chat_template=source)
    setup = replace(_smollm(), config=Config(model=SMOLLM, **keys), card=card)
    return Reading(with_own_dialect(setup), capacity)


def chat_job(jobs, messages=({"role": "user", "content": "Hi"},), **fields):
    return jobs.job({"messages": messages} | fields)


def prompt_of(jobs, messages, **fields):
    [prompt] = chat_job(jobs, messages, **fields).prompts
    return jobs.detokenize(prompt.token_ids)


def said(role, content=None, **fields):
    return {"role": role, "content": content} | fields


def call(call_id, name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": call_id, "type": "function", "function": function}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | fields}
