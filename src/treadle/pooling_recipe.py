"""How a pooling model turns a text into a vector: what its files say, and what the engine's arguments make of that."""

from dataclasses import dataclass
from typing import Literal

from treadle.ops import Activation, PoolingMode
from treadle.pooling_params import PoolingTask

# The last thing that is done to a vector, and the one that `use_activation=False` leaves out.
FinalActivation = Literal["none", "normalise", "sigmoid", "softmax"]


@dataclass(frozen=True)
class DenseStep:
    """A linear layer after the pooling. Its tensors are `{module}.weight` and `{module}.bias`."""

    module: str
    outputs: int
    has_bias: bool
    activation: Activation


@dataclass(frozen=True)
class NormStep:
    """A LayerNorm after the pooling, with tensors that are named in the same way."""

    module: str


@dataclass(frozen=True, kw_only=True)
class PoolingRecipe:
    """The vector is made by one of `modes` with `steps`, `has_classifier`, and `answer_tokens`."""

    task: PoolingTask
    # The results of several modes lie side by side.
    modes: tuple[PoolingMode, ...] = ()
    steps: tuple[DenseStep | NormStep, ...] = ()
    # The checkpoint has its family's own head for classifying a sequence.
    has_classifier: bool = False
    # The model still generates, and scores a prompt by the log-odds that the first of these follows and not the second.
    answer_tokens: tuple[int | str, int | str] | None = None
    # A name for each class. An embedder has none.
    labels: tuple[str, ...] = ()
    activation: FinalActivation = "none"
    # An embedding keeps only its first so many values, after that activation.
    max_dimensions: int | None = None

    # Longer texts are cut to so many tokens. With None they are refused, once they outgrow the context.
    max_length: int | None = None
    lowers_case: bool = False
    # Texts that go before an input, as (name, text).
    prompts: tuple[tuple[str, str], ...] = ()
    default_prompt_name: str | None = None
    # Whether the tokens of such a prompt are among those that are pooled.
    pools_prompt: bool = True
    # Whether the chat template joins a pair. If no file says so, a decoder's does and an encoder's does not.
    uses_chat_template: bool | None = None
    adds_generation_prompt: bool = False

    @property
    def has_pooler(self) -> bool:
        """Whether one takes the place of the model's head, so that the model cannot generate."""
        return not self.answer_tokens
