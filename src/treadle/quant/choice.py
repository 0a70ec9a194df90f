"""Decides the format of each matrix and of the cache, from what is stored and what was asked for. Nothing else does."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, cast

from treadle.config import CacheFormat, WeightFormat
from treadle.quant.formats import DENSE_FORMATS, FORMATS, KEPT_AS, PANEL_ROWS, MatrixFormat
from treadle.weights import Source, Weight

# Quantised values are converted to this when they cannot be kept as they are, since it adds the least error of the
# quantised formats. That happens in four cases:
# - no format holds their stored type (`choose_formats`);
# - a rank's share of the columns cuts through their groups (`Formats.of`);
# - they share a packed matrix with values in another format (`Formats.parts`);
# - a tensor is replaced after the load, in a format that cannot be made from floats.
FALLBACK: MatrixFormat = "q8_0"
# No format holds 8-bit floats. They become q8, which is no larger, and is faster than the fallback.
FP8_TYPE = "FP8"
# By stored type, the format that it gets as a matter of course.
LOADED_AS: dict[str, MatrixFormat] = {**KEPT_AS, FP8_TYPE: "q8"}
# The head and the embeddings lose too much at the precision that suits the layers, so they get at least this.
_LEAST_FOR_VOCABULARY: WeightFormat = "q8"


class Part(NamedTuple):
    """Neighbouring rows of a weight that are packed as one matrix, and so have one format."""

    format: MatrixFormat
    rows: int


@dataclass(frozen=True)
class Formats:
    """The format in which each matrix of a model is kept."""

    default: WeightFormat
    # By tensor name, the formats that follow from the checkpoint and not from the default.
    stored: Mapping[str, MatrixFormat] = field(default_factory=dict)

    def of(self, weight: Weight, source: Source) -> MatrixFormat:
        """The format for one tensor, taken alone. `parts` has the last word, as it sees the whole weight."""
        if not weight.is_quantisable:
            return "f32"
        default = _format_for(weight, self.default)
        kept = self.stored.get(source.name, default)
        if weight.has_whole_groups or kept in (*DENSE_FORMATS, "q8", default):
            return kept
        # The share is quantised afresh from floats. Whoever asked for fewer than eight bits still gets them.
        return default if FORMATS[default].is_calibrated else FALLBACK

    def if_asked_for(self, asked: WeightFormat, weights: list[Weight]) -> "Formats":
        """The formats with `asked` as the default. Quantising twice loses more than once, so it must save bits."""
        stored = {
            source.name: kept
            for weight in weights
            for source in weight.sources
            if (kept := self.stored.get(source.name)) and FORMATS[kept].bits <= FORMATS[_format_for(weight, asked)].bits
        }
        return Formats(asked, stored)

    def parts(self, weight: Weight) -> list[Part]:
        """A weight is packed as one part for each expert, or one for each run of sources with the same format."""
        runs = [
            Part(matrix_format, sum(source.rows for source in sources))
            for matrix_format, sources in groupby(weight.sources, lambda source: self.of(weight, source))
        ]
        # A gate's rows are interleaved with those of its up projection, so the two cannot be packed apart.
        is_divisible = not weight.gated and not weight.num_experts
        if is_divisible and all(run.rows % PANEL_ROWS == 0 for run in runs):
            return runs
        common = _common_format({run.format for run in runs})
        return [Part(common, weight.rows)] * (weight.num_experts or 1)


def choose_formats(
    weights: list[Weight], stored_types: Mapping[str, str], asked: WeightFormat | None, is_native: bool
) -> Formats:
    """`stored_types` is by tensor name. The torch back end keeps all matrices in one dense format."""
    if not is_native:
        return Formats(asked or _dense_format_for(stored_types.values()))
    if asked is not None and asked in DENSE_FORMATS:
        return Formats(asked)
    stored = {name: LOADED_AS.get(stored_type, FALLBACK) for name, stored_type in stored_types.items()}
    as_stored = Formats(_commonest_dense_format(stored_types.values()), stored)
    return as_stored.if_asked_for(asked, weights) if asked else as_stored


def choose_cache_format(weights: list[Weight], formats: Formats, is_kept: bool = True) -> CacheFormat:
    """Attention in integers errs less than quantised layers do, but more than dense ones."""
    sizes = _layer_sizes(weights, formats)
    quantised = sum(size for name, size in sizes.items() if FORMATS[name].is_quantised)
    if 2 * quantised > sizes.total():
        return "q8r"
    # Keys and values that last only for a step are too few to be worth narrowing.
    return "f16" if is_kept else "f32"


def name_formats(weights: list[Weight], formats: Formats) -> str:
    """The formats of the layers' matrices, the commonest first, as in "q4k+q6k"."""
    return "+".join(name for name, _ in _layer_sizes(weights, formats).most_common())


def has_quantised_matrices(weights: list[Weight], formats: Formats) -> bool:
    return any(FORMATS[name].is_quantised for name in _layer_sizes(weights, formats))


def has_calibrated_matrices(weights: list[Weight], formats: Formats) -> bool:
    return any(FORMATS[name].is_calibrated for name in _layer_sizes(weights, formats))


def _layer_sizes(weights: list[Weight], formats: Formats) -> Counter[MatrixFormat]:
    """How many values of the layers' matrices are in each format."""
    sizes: Counter[MatrixFormat] = Counter()
    for weight in weights:
        if weight.is_layer_matrix:
            for source in weight.sources:
                sizes[formats.of(weight, source)] += weight.num_values // len(weight.sources)
    return sizes


def _format_for(weight: Weight, asked: WeightFormat) -> WeightFormat:
    """What asking for a format means for this weight."""
    if weight.is_vocabulary and FORMATS[asked].bits < FORMATS[_LEAST_FOR_VOCABULARY].bits:
        return _LEAST_FOR_VOCABULARY
    return asked


def _common_format(formats: set[MatrixFormat]) -> MatrixFormat:
    if len(formats) == 1:
        return next(iter(formats))
    if formats.issubset(DENSE_FORMATS):
        return "f32"
    # Only the user can have asked for a calibrated one.
    return next((name for name in formats if FORMATS[name].is_calibrated), FALLBACK)


def _dense_format_for(stored_types: Iterable[str]) -> WeightFormat:
    types = set(stored_types)
    if types == {"F32"}:
        return "f32"
    # Quantised matrices go along with the floats beside them.
    return "f16" if {KEPT_AS.get(each) for each in types}.intersection(DENSE_FORMATS) == {"f16"} else "bf16"


def _commonest_dense_format(stored_types: Iterable[str]) -> WeightFormat:
    """A checkpoint without a dense matrix gets q8."""
    counts = Counter(KEPT_AS[each] for each in stored_types if KEPT_AS.get(each) in DENSE_FORMATS)
    return cast(WeightFormat, max(counts, key=lambda name: counts[name], default="q8"))
