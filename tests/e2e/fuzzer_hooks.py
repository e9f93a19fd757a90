"""Loaded by schemathesis, for the fuzzer's test."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    """A model with random weights never ends a chat, so each would fill the whole context."""
    body = case.body
    for prompt, limit in (("messages", "max_tokens"), ("input", "max_output_tokens")):
        if isinstance(body, dict) and prompt in body and body.get(limit) is None:
            body[limit] = 16
