"""What holds a request's answer to a shape: a grammar, a budget for reasoning, and the markers that it is read by."""

import threading
import warnings
from typing import TYPE_CHECKING, cast

from treadle.decoding.rules import ModelTraits
from treadle.errors import InvalidRequestError
from treadle.outputs import RequestOutput
from treadle.sampling_params import SamplingParams, StructuredOutputsParams
from treadle.text.answers.turn import Turn
from treadle.text.detokenizer import Vocabulary
from treadle.text.grammar import Grammar
from treadle.text.thinking import ThinkingBudget

if TYPE_CHECKING:
    from treadle.text.guide import Guide, GuideMaker

MAX_GRAMMAR_CHARACTERS = 1 << 20


def _check_size(source: str) -> None:
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"its grammar has more than {MAX_GRAMMAR_CHARACTERS} characters")


class Constraints:
    def __init__(self, model: ModelTraits, vocabulary: Vocabulary) -> None:
        self._model, self._vocabulary, self._lock = model, vocabulary, threading.Lock()
        self._maker: GuideMaker | None = None

    def marker_ids(self, turn: Turn) -> set[int]:
        return {token_id for marker in turn.markers for token_id in self._encode(marker)}

    def thinking_budget(self, params: SamplingParams, turn: Turn) -> ThinkingBudget | None:
        if params.thinking_token_budget is None or not turn.reasoning_end:
            return None
        return ThinkingBudget(params.thinking_token_budget, turn, self._encode(turn.reasoning_end), self._vocabulary)

    def guide(self, params: SamplingParams, turn: Turn) -> "Guide | None":
        wanted = cast(StructuredOutputsParams | None, params.structured_outputs)
        if wanted is None and not turn.constrains:
            return None
        name = "structured_outputs" if wanted else "tools"
        try:
            # The user's text is measured before it is parsed, and the whole grammar before it is compiled.
            _check_size(getattr(wanted, "grammar", None) or "")
            maker = self._guide_maker()
            grammar = Grammar(maker.spell)
            source = grammar.finish(turn.grammar(grammar, grammar.structured(wanted) if wanted else None))
            _check_size(source)
            return maker.make(source)
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequestError(
                f"{name} cannot be enforced: {' '.join(str(error).split())[:400]}", name
            ) from None

    def _guide_maker(self) -> "GuideMaker":
        """It takes half a second or more, so an engine that needs none makes none."""
        from treadle.text.guide import GuideMaker

        if not self._model.eos_ids:
            raise ValueError("the model has no EOS token to end on")
        with self._lock:
            self._maker = self._maker or GuideMaker(self._model.tokenizer, self._model.vocab_size, self._model.eos_ids)
            return self._maker

    def _encode(self, text: str) -> list[int]:
        return list(self._model.tokenizer.encode(text, add_special_tokens=False))


def warn_if_cut_off(output: RequestOutput, params: SamplingParams) -> None:
    if params.structured_outputs and any(each.finish_reason == "length" for each in output.outputs):
        message = (
            f"a structured output was cut off at its length limit (max_tokens={params.max_tokens}), and may not parse"
        )
        warnings.warn(message, stacklevel=3)
