"""Loaded by schemathesis, for the fuzzer's test."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    """A model with random weights never ends a chat, so each would fill the whole context."""
    body = case.body
    if isinstance(body, dict) and "messages" in body and body.get("max_tokens") is None:
        body["max_tokens"] = 16
