"""The contract between models and back ends: the operations, and the arrays that go into and come out of a step."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from treadle.weights import Weight

TokenIds: TypeAlias = "array[int]"
Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
# The attention that each position has received, in fixed point.
AttentionScores = NDArray[np.int64]
Activation = Literal["none", "silu", "gelu_tanh", "clamped_swiglu", "sigmoid", "tanh", "gelu", "relu"]
# "clamped_swiglu" is gpt-oss's activation: gate * sigmoid(SLOPE * gate) * (up + 1), after the gate has been clamped to
# at most LIMIT, and up to between -LIMIT and LIMIT.
SWIGLU_LIMIT = 7.0
SWIGLU_SLOPE = 1.702
# How the rows of a text become one. "mean_sqrt_length" divides their sum by the root of their number, and
# "weighted_mean" weights each by its position, counted from 1.
PoolingMode = Literal["first", "last", "mean", "max", "mean_sqrt_length", "weighted_mean"]
# The `AttentionSpec.query_scaling` that leaves queries as they are.
NO_QUERY_SCALING = (0.0, 1)
# Recurrent layers remember the inputs of this many drafts, so a step of a model that has some takes no more.
DRAFT_PLACES = 64
# A predictor's caches have spare room for its guesses: blocks for this many positions, and this many slots.
SPARE_POSITIONS = 1024
SPARE_SLOTS = DRAFT_PLACES

# A back end's activations, one row for each token. Models pass them on and never look inside.
Rows = TypeVar("Rows")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Linear:
    """A matrix product, and the bias that is added to it."""

    weight: Weight
    bias: Weight | None = None


@dataclass(frozen=True)
class Norm:
    """An RMSNorm or a LayerNorm of each row."""

    weight: Weight
    epsilon: float
    bias: Weight | None = None
    # LayerNorm rather than RMSNorm.
    centered: bool = False
    # Added to the weight, for families that multiply by 1 + weight.
    offset: float = 0.0


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding.

    It turns dimensions i and i + len(frequencies) of each query and key by the angle position * frequencies[i].
    """

    frequencies: tuple[float, ...]
    # Multiplies the dimensions that turn.
    magnitude: float = 1.0
    # The context that these frequencies are for, if it is less than the model's.
    max_positions: int | None = None
    # The last two follow from a model's configuration and change nothing for text, so they are no part of its identity.
    # For each frequency, the axis whose position it goes by, in a step that has `ImageInputs.axis_positions`.
    axes: tuple[int, ...] = field(default=(), repr=False)
    # A head is cut into so many parts. Each takes its share of the frequencies, and turns within itself.
    num_parts: int = field(default=1, repr=False)


@dataclass(frozen=True)
class DistanceBias:
    """What each head adds to a score, by how far the key lies after the query."""

    # It has a row for each bucket and a column for each head.
    table: Weight
    # The bucket of each distance, with that of 0 in the middle. The two at the ends serve for all beyond.
    buckets: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """One layer's attention, and with it the shape of that layer's cache."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None = None
    # The most positions that a query sees, its own included.
    window: int | None = None
    # The RMSNorm of each query, then that of each key, applied before rope. The two may differ only in their weights.
    head_norms: tuple[Norm, ...] = ()
    # Attention sinks: for each head, one more logit in the softmax, which draws attention and contributes no value.
    sinks: Weight | None = None
    # An RMSNorm of each value, without a weight.
    value_norm: bool = False
    # Each query head is followed by `head_size` gates, whose sigmoids multiply that head's output.
    gated: bool = False
    # As (beta, period): queries are multiplied by 1 + beta * log(1 + position // period).
    query_scaling: tuple[float, int] = NO_QUERY_SCALING
    # An earlier layer whose cache this one reads, having none of its own.
    kv_source: "AttentionSpec | None" = None
    # No later query sees a sequence's first position.
    hides_first: bool = False
    # Its cache has blocks for so many more positions than the other layers' have. They are numbered after the others.
    spare_positions: int = 0
    # Without a cache, a step has to bring its sequences whole. Only then are the last two fields possible.
    is_cached: bool = True
    # A query also sees as far after itself as it sees before.
    is_bidirectional: bool = False
    distance_bias: DistanceBias | None = None
    # With a cache: a query in an image also sees the rest of that image.
    sees_whole_images: bool = False

    def spare_blocks(self, block_size: int) -> int:
        return -(-self.spare_positions // block_size)


@dataclass(frozen=True, eq=False)
class ConvolutionSpec:
    """A gated causal convolution. Each input row is B, C and x side by side, and the output is C * conv(B * x).

    Each channel has taps of its own, and the first tap is for the oldest input.
    """

    taps: Weight
    bias: Weight | None = None
    spare_slots: ClassVar[int] = 0

    @property
    def state_floats(self) -> int:
        """The size of one sequence's state: each channel's latest inputs, one fewer than it has taps."""
        num_taps = self.taps.inputs or 1
        return self.taps.rows * (num_taps - 1)

    @property
    def input_floats(self) -> int:
        """The size of one token's inputs."""
        return 3 * self.taps.rows


@dataclass(frozen=True, eq=False)
class DeltaSpec:
    """The gated delta rule. Queries, keys and values go through a convolution, and each value head keeps a matrix."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: Weight
    # For each head, the matrix decays by exp(-exp(log_rate) * softplus(step + step_bias)).
    log_rates: Weight
    step_bias: Weight
    # Normalises each head's output, before that is gated.
    norm: Norm
    # Which key head a value head reads. If tiled, value head i reads i % key_heads. Otherwise neighbours share one.
    tiled: bool = False
    spare_slots: ClassVar[int] = 0

    @property
    def state_floats(self) -> int:
        """The size of one sequence's state: the convolution's, then a matrix for each value head."""
        return ConvolutionSpec(self.taps).state_floats + self.value_heads * self.key_size * self.value_size

    @property
    def input_floats(self) -> int:
        """The size of one token's inputs: what is projected, then the gates."""
        return self.taps.rows + self.value_heads * (self.value_size + 2)


@dataclass(frozen=True, eq=False)
class ShiftSpec:
    """A delay by one token. A sequence's state is its latest row."""

    width: int
    # Its state has so many more slots than the other layers' have. They are numbered after the others.
    spare_slots: int = 0

    @property
    def state_floats(self) -> int:
        return self.width

    @property
    def input_floats(self) -> int:
        return self.width


StateSpec = ConvolutionSpec | DeltaSpec | ShiftSpec


@dataclass(frozen=True)
class Experts:
    """A mixture of experts, each a gated feed-forward network. A row gets the weighted sum of its `top_k` likeliest."""

    router: Linear
    up: Linear
    activation: Activation
    down: Linear
    top_k: int
    # The sum's weights are the softmax of the router's logits: over the chosen experts if this is set, else over all.
    normalise: bool
    # A further factor for each expert.
    scales: Weight | None = None


class Ops(Protocol[Rows]):
    """The fused operations that models are written in, bound to one step's inputs."""

    def embed(self, table: Weight, scale: float = 1.0) -> Rows:
        """Looks up each row's token, its position or its type, by the table's role. Another rank's ids give zeros."""

    def place_images(self, rows: Rows, scale: float = 1.0) -> Rows:
        """Replaces the embeddings of images' tokens with their vectors, times `scale`."""

    def take_vectors(self, width: int) -> Rows:
        """For a step that brings a vector for every row, as that of a vision tower does."""

    def blend(self, table: Weight) -> Rows:
        """Gives each row the weighted sum of its `ImageInputs.table_rows`."""

    def normalise(self, rows: Rows, epsilon: float) -> Rows:
        """An RMSNorm without a weight."""

    def add_norm(self, rows: Rows, residual: Rows | None, norm: Norm) -> tuple[Rows, Rows]:
        """Returns the norm of `rows + residual`, and that sum."""

    def linear(self, rows: Rows, linear: Linear, activation: Activation = "none") -> Rows: ...

    def gated_linear(self, rows: Rows, linear: Linear, activation: Activation) -> Rows:
        """activation(gate(rows)) * up(rows)"""

    def attention(self, qkv: Rows, spec: AttentionSpec) -> Rows:
        """Applies rope, writes keys and values to the cache, and attends over the cache, if the spec has one.

        Without values in `qkv`, the keys' projection serves for both. With a `kv_source`, it has only queries.
        """

    def cache_keys_and_values(self, qkv: Rows, spec: AttentionSpec) -> None:
        """As `attention`, for rows whose outputs nothing needs."""

    def shift(self, rows: Rows, spec: ShiftSpec) -> Rows:
        """Gives each row the one before it in its sequence, and the first row of all zeros."""

    def gated_convolution(self, rows: Rows, spec: ConvolutionSpec) -> Rows: ...

    def gated_delta(self, projected: Rows, gates: Rows, spec: DeltaSpec) -> Rows:
        """`projected` holds the queries, keys, values and output gates, side by side.

        `gates` holds each value head's strength of writing, and then each one's step of decay.
        """

    def experts(self, rows: Rows, experts: Experts, for_router: Rows | None = None) -> Rows: ...

    def add(self, first: Rows, second: Rows) -> Rows: ...

    def multiply(self, rows: Rows, factors: Rows) -> Rows:
        """Elementwise. `factors` has the shape of `rows`, or a single column."""

    def scale(self, rows: Rows, factor: float | Weight) -> Rows: ...

    def activate(self, rows: Rows, activation: Activation) -> Rows: ...

    def clamp(self, rows: Rows, low: Weight, high: Weight) -> Rows:
        """Each bound is one number."""

    def broadcast(self, vector: Weight) -> Rows:
        """Gives every row these values."""

    def take_columns(self, rows: Rows, columns: range) -> Rows: ...

    def join_columns(self, first: Rows, second: Rows) -> Rows: ...

    def once(self, compute: "Callable[[Ops[Rows]], Result]") -> Result:
        """Calls `compute` once in a step, for a result that several layers need. Equal callables share a result."""

    def all_reduce(self, rows: Rows) -> Rows:
        """Sums the ranks' partial results."""

    def gather(self, logits: Rows, head: Weight) -> Rows | None:
        """Joins the ranks' parts of the vocabulary on the first rank. The others get None."""

    def receive(self, width: int) -> tuple[Rows, Rows]:
        """The rows and the residual that the pipeline's previous stage sent."""

    def send(self, rows: Rows, residual: Rows) -> None: ...

    def take_rows(self, rows: Rows) -> Rows:
        """Keeps the rows that need logits: those of this run of the head, if it runs several times."""

    def pool_rows(self, rows: Rows, mode: PoolingMode) -> Rows:
        """As `take_rows`, but pools each with the rows before it, from its entry in `pooled_starts` on."""

    def join_rows(self, rows: Rows, count: int) -> Rows:
        """As `take_rows`, but each comes last of `count` neighbouring rows, side by side."""

    def sample(self, logits: Rows) -> None:
        """Gives the step its sampled tokens or, if it has no sampling inputs, these rows themselves."""


class Network(Protocol):
    """What a back end runs: a model, or one rank's part of it."""

    @property
    def weights(self) -> Sequence[Weight]: ...

    @property
    def attention_specs(self) -> Sequence[AttentionSpec]:
        """One for each KV cache, so a layer that reads another's cache adds none."""

    @property
    def ropes(self) -> Sequence[Rope | None]:
        """Those of all its attention, with a cache or without."""

    @property
    def state_specs(self) -> Sequence[StateSpec]: ...

    @property
    def guesser(self) -> "Network | None":
        """What runs the steps that are `for_predictor`. Its weights, caches and states are among this network's."""

    def run_body(self, ops: Ops[Rows]) -> Rows | None:
        """Returns the input of the head, unless that is on a later stage."""

    def run_head(self, ops: Ops[Rows], rows: Rows) -> None:
        """Runs once for every few logit rows, so that the logits in memory are bounded."""


@dataclass(slots=True)
class SamplingInputs:
    """What to do with each logit row. Ragged fields come as running offsets into flat arrays."""

    # Ids from here on are never chosen.
    vocab_size: int
    # The token to score in place of a draw, or -1.
    forced_ids: Ints
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    # Each seeds the noise with which its row's token is drawn.
    noise_keys: NDArray[np.uint64]
    # How many of the likeliest tokens to report.
    num_top: Ints
    # How many candidates to report for beam search: the best tokens after the mask, the biases and the penalties.
    num_candidates: Ints
    # Which row of `masks` applies, or -1 for none. A mask has a set bit for each allowed id.
    mask_rows: Ints
    masks: NDArray[np.uint32]
    # Added to logits; minus infinity bans a token.
    bias_offsets: Ints
    bias_ids: Ints
    bias_values: Floats
    # Penalties apply to the tokens of a row's history, whose first `prompt_lengths` are its prompt.
    repetition_penalty: Floats
    frequency_penalty: Floats
    presence_penalty: Floats
    prompt_lengths: Ints
    history_offsets: Ints
    history_ids: Ints
    # What `logprob`, `rank` and the likeliest tokens are of. Logits take the place of log-probabilities; and, except
    # for a forced id, the values that were drawn from take the place of the model's own.
    reports_logits: bool = False
    reports_processed: bool = False


# The axes of a text model's positions: time, row and column. A still image has one position in time.
NUM_TEXT_AXES = 3


@dataclass(slots=True)
class ImageInputs:
    """What images add to a step: that of a text model, or that of a vision tower, whose rows are patches."""

    # The rows that are given a vector, in order, and those vectors as [row, value].
    rows: Ints | None = None
    vectors: Floats | None = None
    # As [row, axis], for ropes that have axes. With None, every axis has the row's own position.
    axis_positions: Ints | None = None
    # For each row, how many of the rows after it are of the same image.
    lookaheads: Ints | None = None
    # What `Ops.blend` sums, both as [row, term].
    table_rows: Ints | None = None
    table_weights: Floats | None = None


@dataclass(slots=True)
class ModelInputs:
    """One step's inputs, as flat arrays. Below, a sequence has c tokens in the cache and t tokens in all."""

    input_ids: Ints  # the t - c new tokens of each sequence, joined
    position_ids: Ints
    past_kv_lengths: Ints  # c
    total_kv_lengths: Ints  # t
    input_offsets: Ints  # running sums of t - c, from 0
    cu_seqlens: Ints  # running sums of t, from 0
    block_tables: Ints | None = None  # padded with -1; None for a static cache, or without any
    slot_mapping: Ints | None = None  # the cache slot of each new token
    sampling: SamplingInputs | None = None
    logit_rows: Ints | None = None  # the rows that need logits, repeats allowed; None is all of them
    # Like block_tables, for the layers with a sliding window. None has them use the same blocks as the others.
    window_block_tables: Ints | None = None
    tally_attention: bool = False  # for `InferEngine.attention_received`
    # For recurrent layers: the slot that each sequence's state is read from (-1 is zeros), and the slot that holds it
    # after each new token. A single sequence may leave them None, and then has slot 0.
    past_state_slots: Ints | None = None
    state_slots: Ints | None = None
    # Drafts are a sequence's last tokens, and change no slot. For each token: the place at which recurrent layers
    # remember its inputs, or -1 if it is no draft. None is a step without drafts.
    draft_places: Ints | None = None
    # The remembered drafts that were right, as rows of (slot, first place, count). The slots take them in first.
    kept_drafts: Ints | None = None
    # The step runs only the layer for multi-token prediction, on one token of each sequence. It may use the spare
    # blocks and slots of that layer.
    for_predictor: bool = False
    # For a model with an embedding of types: 0 for each token of a pair's first text, and 1 for its second.
    token_type_ids: Ints | None = None
    # For a pooler that needs several rows: the first of them, for each logit row. The logit row is the last.
    pooled_starts: Ints | None = None
    images: ImageInputs | None = None
    # For each row, the slot of its adapter, or -1. None is a step without adapters.
    adapter_slots: Ints | None = None


# `id` is -1 where no token qualifies. `logprob` and `rank` are by default the model's own. `score` is only for
# candidates: the log-probability after the row's mask, biases and penalties.
SCORED_TOKEN = np.dtype([("id", np.int32), ("logprob", np.float32), ("rank", np.int32), ("score", np.float32)])


class SampledTokens(NamedTuple):
    """A step's result, as arrays of SCORED_TOKEN.

    `chosen` has one for each logit row. `top` has each row's `num_top`, row after row, and `candidates` likewise.
    """

    chosen: NDArray[np.void]
    top: NDArray[np.void]
    candidates: NDArray[np.void]
