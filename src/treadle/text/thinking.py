"""Ends an answer's reasoning once it has used its budget, by forcing the tokens that close it."""

from collections.abc import Sequence
from dataclasses import dataclass

from treadle.text.answers.turn import Turn
from treadle.text.detokenizer import Vocabulary

# Reasoning that has not begun, or is within a character, is closed if it can be within this many more tokens.
_GRACE = 16


@dataclass(frozen=True)
class ThinkingBudget:
    num_tokens: int
    turn: Turn
    closing_ids: list[int]
    vocabulary: Vocabulary

    def forced_after(self, generated: Sequence[int]) -> int | None:
        """It goes by the tokens alone, so it holds for drafts and forks as well."""
        if not self.num_tokens <= len(generated) < self.num_tokens + _GRACE + len(self.closing_ids):
            return None
        text = "".join(map(self.vocabulary.text_of, generated[: self.num_tokens]))
        for start in range(self.num_tokens, min(len(generated), self.num_tokens + _GRACE) + 1):
            is_whole = self.vocabulary.ends_with_whole_character(generated[max(0, start - 4) : start])
            if is_whole and self.turn.is_reasoning_after(text):
                return next(iter(self.closing_ids[len(generated) - start :]), None)
            text += "".join(map(self.vocabulary.text_of, generated[start : start + 1]))
        return None
