"""Writes text beside a call as gpt-oss does, in a message on the commentary channel.

Its template has no way to write one. It would write a final answer, and then drop the reasoning
before that. So the template gets a call that stands in for the text, and the prompt is mended.
"""

import re
import secrets
from typing import Any

# Random, so that no client's tool has such a name.
_NAME = secrets.token_hex(8)
_RENDERED = re.compile(rf" to=functions\.{_NAME}([0-9a-f]*).*?<\|call\|>")


def stand_in_for(text: str) -> dict[str, Any]:
    function = {"name": _NAME + text.encode().hex(), "arguments": {}}
    return {"type": "function", "function": function}


def with_commentary(prompt: str) -> str:
    return _RENDERED.sub(
        lambda call: f"<|channel|>commentary<|message|>{bytes.fromhex(call[1]).decode()}<|end|>",
        prompt,
    )
