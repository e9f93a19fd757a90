"""Stop strings over text that arrives in pieces."""

from bisect import bisect_right


class StopStrings:
    """A request's stop strings. Its sequences share one, since it holds no progress."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._sorted = sorted(stops)
        self._initials = frozenset(stop[0] for stop in stops)

    def could_start_in(self, text: str) -> bool:
        return not self._initials.isdisjoint(text)

    def first_match(self, text: str, seen: int) -> tuple[int, str] | None:
        """The start and string of the match that ends first, past the `seen` characters."""
        best, best_end = None, len(text) + 1
        for stop in self._stops:
            if stop in text:
                start = text.find(stop, max(seen - len(stop) + 1, 0))
                if start >= 0 and start + len(stop) < best_end:
                    best, best_end = (start, stop), start + len(stop)
        return best

    def open_ending(self, text: str) -> str:
        """The longest end of the text that more text could turn into a stop string.

        A start that is ruled out is never tried again, so each character is ruled out once.
        """
        for start, letter in enumerate(text):
            if letter in self._initials:
                ending = text[start:]
                # Strings that extend another sort directly after it.
                after = bisect_right(self._sorted, ending)
                if after < len(self._sorted) and self._sorted[after].startswith(ending):
                    return ending
        return ""
