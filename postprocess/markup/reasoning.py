"""Parts a message's opening <think> block from the rest, however the text is cut."""

from typing import Literal

from postprocess.stops import StopStrings

OPENER, CLOSER = "<think>", "</think>"
_CLOSING = StopStrings((CLOSER,))


class ReasoningSplitter:
    def __init__(self, opened: bool) -> None:
        self._stage: Literal["start", "thinking", "gap", "answer"] = (
            "thinking" if opened else "start"
        )
        self._held = ""

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """The new reasoning, and the new answer."""
        text, self._held, reasoning = self._held + text, "", ""
        if self._stage == "start":
            if (start := text.lstrip()).startswith(OPENER):
                self._stage, text = "thinking", start.removeprefix(OPENER)
            elif OPENER.startswith(start) and not final:
                self._held, text = text, ""
            else:
                self._stage = "answer"
        if self._stage == "thinking":
            reasoning, closer, text = text.partition(CLOSER)
            if closer:
                self._stage = "gap"
            elif not final:
                self._held = _CLOSING.open_ending(reasoning)
                reasoning = reasoning.removesuffix(self._held)
        if self._stage == "gap" and (text := text.lstrip()):
            self._stage = "answer"
        return reasoning, text
