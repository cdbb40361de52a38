"""Finds a loop: text whose end is the same tokens, round after round.

Only exact repetition counts, and only once it has gone on for long. The rows of a table and the lines of code are
often nearly alike, and a model that checks its work may well write the same passage two or three times.
"""

# A loop is ended within this many tokens or this many rounds, whichever is more.
LOOP_TOKENS, LOOP_ROUNDS = 1500, 4
CHECK_EVERY = 16  # tokens
MARGIN = CHECK_EVERY + 8  # for the wait until the next check, and for the tokens that close the reasoning
ENDING = 1024  # in any loop that is long enough, this many last tokens also stand one round earlier


class LoopDetector:
    """Checks at fixed positions, so its verdict does not depend on how many tokens each step brings."""

    def __init__(self) -> None:
        # One character for each token, so that str.find does the searching. The newest token comes first, since only
        # a forward search takes linear time on repetitive text.
        self._backwards = ""
        self._unchecked: list[int] = []

    def completes_loop(self, token: int) -> bool:
        """Takes the text's next token."""
        self._unchecked.append(token)
        if len(self._unchecked) < CHECK_EVERY:
            return False
        text = self._backwards = "".join(map(chr, reversed(self._unchecked))) + self._backwards
        self._unchecked.clear()

        period = text.find(text[:ENDING], 1)
        if period < 0:
            return False
        length = max(LOOP_TOKENS, LOOP_ROUNDS * period) - MARGIN
        return text[: length - period] == text[period:length]
