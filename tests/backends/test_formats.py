"""The table of formats agrees with the native one and with GGUF's, and each matrix gets the format that it should."""

from typing import get_args

import gguf
import numpy as np
import pytest

from treadle.backends.cpu import _native
from treadle.config import WeightFormat
from treadle.quant.choice import Formats, Part, choose_cache_format, choose_formats
from treadle.quant.formats import FORMATS, PANEL_ROWS, MatrixFormat
from treadle.weights import GROUP_SIZE, Source, Weight


def test_both_tables_and_the_types_list_the_same_formats():
    assert set(FORMATS) == set(_native.Format.__members__) == set(get_args(MatrixFormat))
    assert all(FORMATS[name].from_floats for name in get_args(WeightFormat))
    assert GROUP_SIZE == _native.GROUP_SIZE
    assert PANEL_ROWS == _native.PANEL_ROWS


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_has_the_same_traits_in_python_in_the_core_and_in_gguf(name):
    ours = FORMATS[name]
    native = _native.traits(_native.Format[name])
    assert (ours.bits, ours.is_quantised, ours.from_floats) == (native.bits, native.is_quantised, native.from_floats)
    assert ours.is_calibrated == native.is_calibrated
    if ours.stored_type is None:
        assert native.stored_block_bytes == 0
        return
    if name.startswith("int4"):
        assert name == f"int4_{native.stored_block_groups * GROUP_SIZE}"
        return
    gguf_sizes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[ours.stored_type]]
    if ours.is_quantised:
        assert gguf_sizes == (native.stored_block_groups * GROUP_SIZE, native.stored_block_bytes)
    else:
        assert gguf_sizes == (1, ours.bits // 8)


@pytest.mark.parametrize("name", FORMATS)
def test_floats_are_packed_only_into_the_formats_that_say_so(name):
    device = _native.Device("portable", 1)
    matrix = _native.Matrix(_native.Arena(1 << 16), _native.Format[name], 2, GROUP_SIZE, False)
    ones = np.ones((2, GROUP_SIZE), np.float32)
    if FORMATS[name].from_floats:
        matrix.pack(device, 0, ones, _native.Format.f32)
        if FORMATS[name].stored_type:
            np.testing.assert_array_equal(matrix.unpack(device), ones)
        else:
            # After a rotation, only the mean of equal values is kept.
            assert np.mean(matrix.unpack(device)) == pytest.approx(1, abs=2**-8)
    else:
        with pytest.raises(ValueError, match="cannot be quantised"):
            matrix.pack(device, 0, ones, _native.Format.f32)


def parts_of(types, asked=None, rows=64, **options):
    """The parts of a weight that has a source of each stored type."""
    stored_types = {f"tensor {index}": stored_type for index, stored_type in enumerate(types)}
    weight = Weight(tuple(Source(name, (rows,)) for name in stored_types), 256, **options)
    return choose_formats([weight], stored_types, asked, is_native=True).parts(weight)


@pytest.mark.parametrize(
    ("stored_type", "asked", "role", "expected"),
    [
        ("F16", None, "layer", "f16"),
        ("Q5_K", None, "layer", "q5k"),
        ("IQ2_XS", None, "layer", "q8_0"),
        ("Q5_K", "f32", "layer", "f32"),
        ("BF16", "q8", "layer", "q8"),
        ("Q6_K", "q8", "layer", "q6k"),
        ("Q8_0", "q8", "layer", "q8_0"),
        ("Q4_0", "q4", "layer", "q4_0"),
        ("Q6_K", "q4", "layer", "q4"),
        ("Q4_K", "q4", "layer", "q4k"),
        ("Q5_K", "q5", "layer", "q5k"),
        ("Q6_K", "q5", "layer", "q5"),
        ("Q8_0", "q6", "layer", "q6"),
        ("BF16", "q6", "vocabulary", "q8"),
        ("IQ2_XS", "q4", "layer", "q4"),
        ("BF16", "q4", "vocabulary", "q8"),
        ("Q6_K", "q4", "vocabulary", "q6k"),
        ("BF16", "q4", "router", "f32"),
    ],
)
def test_a_matrix_keeps_its_type_unless_the_format_asked_for_is_smaller_or_dense(stored_type, asked, role, expected):
    assert parts_of([stored_type], asked, role=role) == [Part(expected, 64)]


def test_a_share_that_cuts_through_stored_groups_is_converted():
    assert parts_of(["Q4_K"], skipped_inputs=(32, 64)) == [Part("q4k", 64)]
    assert parts_of(["Q4_K"], skipped_inputs=(48, 0)) == [Part("q8_0", 64)]
    assert parts_of(["Q4_0"], "q4", skipped_inputs=(48, 0)) == [Part("q4", 64)]
    assert parts_of(["F16"], skipped_inputs=(48, 0)) == [Part("f16", 64)]


def test_unlike_sources_are_packed_apart_where_they_can_be():
    assert parts_of(["Q4_K", "Q4_K", "Q6_K"]) == [Part("q4k", 128), Part("q6k", 64)]
    assert parts_of(["Q4_K", "Q6_K"], rows=48) == [Part("q8_0", 96)]
    assert parts_of(["Q4_K", "Q6_K"], gated=True) == [Part("q8_0", 128)]
    assert parts_of(["Q4_0", "Q6_K"], "q4", gated=True) == [Part("q4", 128)]
    assert parts_of(["F16", "BF16"], gated=True) == [Part("f32", 128)]


def test_each_expert_is_a_part():
    stack = Weight((Source("experts", (64,)),), 256, num_experts=3)
    assert Formats("q4").parts(stack) == [Part("q4", 64)] * 3


@pytest.mark.parametrize(
    ("types", "asked", "expected"),
    [
        (["BF16"], None, "f16"),
        (["BF16"], "q8", "q8r"),
        (["F16", "F16", "Q4_K", "Q5_K", "Q6_K"], None, "q8r"),
        (["Q4_K", "F16", "F16"], None, "f16"),
        (["Q4_K"], "f32", "f16"),
    ],
)
def test_attention_is_in_integers_if_most_of_the_layers_are_quantised(types, asked, expected):
    stored_types = {f"tensor {index}": stored_type for index, stored_type in enumerate(types)}
    weights = [Weight((Source(name, (64,)),), 256) for name in stored_types]
    assert choose_cache_format(weights, choose_formats(weights, stored_types, asked, is_native=True)) == expected


@pytest.mark.parametrize(("asked", "expected"), [("q8", "q8_0"), ("q4", "q4")])
def test_what_asking_would_give_is_what_it_gives(asked, expected):
    weights = [Weight((Source("tensor", (64,)),), 256)]
    loaded, reloaded = (choose_formats(weights, {"tensor": "Q8_0"}, each, is_native=True) for each in (None, asked))
    assert loaded.if_asked_for(asked, weights) == reloaded
    assert reloaded.parts(weights[0]) == [Part(expected, 64)]
