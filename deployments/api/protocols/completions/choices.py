"""One choice of a reply that is not streamed, gathered in little memory as its deltas come."""

from array import array

from postprocess.messages import CallDelta, Delta, PackedLogprobs


class GatheredChoice:
    __slots__ = ("_calls", "_last", "_logprobs", "_reasoning", "_text", "_token_ids")

    def __init__(self) -> None:
        self._text, self._reasoning = bytearray(), bytearray()
        self._token_ids = array("i")
        self._logprobs = PackedLogprobs()
        # The name and the arguments of each call, by its number.
        self._calls: dict[int, tuple[str | None, bytearray]] = {}

    def add(self, delta: Delta) -> None:
        self._text += delta.text.encode()
        self._reasoning += delta.reasoning.encode()
        self._token_ids.extend(delta.token_ids)
        if delta.logprobs:
            self._logprobs.extend(delta.logprobs)
        if delta.finish_reason:
            self._logprobs.seal()
        for call in delta.calls:
            _, arguments = self._calls.setdefault(call.number, (call.name, bytearray()))
            arguments += call.arguments.encode()
        self._last = delta

    def as_one_delta(self) -> Delta:
        calls = self._calls.items()
        return self._last._replace(
            text=self._text.decode(),
            token_ids=self._token_ids.tolist(),
            logprobs=self._logprobs,
            reasoning=self._reasoning.decode(),
            calls=tuple(CallDelta(number, name, text.decode()) for number, (name, text) in calls),
        )
