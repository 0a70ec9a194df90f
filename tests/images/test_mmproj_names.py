"""Which mmproj file belongs to a model. The names follow the patterns of each publisher's repositories."""

import pytest

from tests.checkpoint.test_gguf_names import GEMMA_3, GEMMA_4, MRADERMACHER, UNSLOTH, typed
from treadle.checkpoint.hub.mmproj_names import mmprojs_in_folder, mmprojs_in_repository

SMOL = "SmolVLM-256M-Instruct-Q8_0.gguf"
SMOL_MMPROJS = typed("mmproj-SmolVLM-256M-Instruct-{}.gguf", "Q8_0 f16")
TWO_SIZES = ["gemma-3-4b-it-Q4_0.gguf", "gemma-3-12b-it-Q4_0.gguf"]


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        (GEMMA_3[0], GEMMA_3, "mmproj-model-f16-4B.gguf"),
        (GEMMA_4[0], GEMMA_4, "gemma-4-E2B-it-mmproj.gguf"),
        ("Q4_K_M/gemma-4-31B-it-Q4_K_M-00001-of-00002.gguf", UNSLOTH, "mmproj-F16.gguf"),
        (MRADERMACHER[0], MRADERMACHER, "gemma-3-4b-it-qat-q4_0-unquantized.mmproj-f16.gguf"),
        (SMOL, SMOL_MMPROJS, SMOL_MMPROJS[1]),
        (SMOL, typed("mmproj-{}.gguf", "F32 Q8_0 BF16"), "mmproj-BF16.gguf"),
        ("tuned-Q4_0.gguf", ["mmproj-base-f16.gguf"], "mmproj-base-f16.gguf"),
        ("b/m-Q4_0.gguf", ["a/m-Q4_0.gguf", "a/mmproj-F16.gguf", "b/mmproj-Q8_0.gguf"], "b/mmproj-Q8_0.gguf"),
        ("b/m-Q4_0.gguf", ["a/m-Q4_0.gguf", "a/mmproj-F16.gguf"], None),
        ("m-Q4_0.gguf", ["mmproj/mmproj-F16.gguf"], "mmproj/mmproj-F16.gguf"),
        (TWO_SIZES[1], [*TWO_SIZES, *typed("mmproj-{}-f16.gguf", "4b 12b")], "mmproj-12b-f16.gguf"),
        (TWO_SIZES[1], [*TWO_SIZES, "mmproj-4b-f16.gguf"], None),
        (SMOL, ["README.md"], None),
    ],
)
def test_in_a_repository(model, others, expected):
    assert next(iter(mmprojs_in_repository(model, {model, *others})), None) == expected


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        (SMOL, [*SMOL_MMPROJS, *TWO_SIZES, "mmproj-F16.gguf"], SMOL_MMPROJS[1]),
        # It has SmolVLM's width.
        ("SmolLM2-135M-Instruct-Q8_0.gguf", SMOL_MMPROJS, None),
        ("SmolVLM-256M-Instruct-tuned-Q8_0.gguf", [SMOL, *SMOL_MMPROJS], None),
        ("model.gguf", SMOL_MMPROJS, SMOL_MMPROJS[1]),
        ("model.gguf", [*SMOL_MMPROJS, "mmproj-other.gguf"], None),
        ("m-UD-Q4_K_XL.gguf", ["m-IQ4_XS.gguf", "m-MXFP4_MOE.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (SMOL, ["mmproj-F16.gguf", "._mmproj-F16.gguf", "._x.gguf", "imatrix.gguf"], "mmproj-F16.gguf"),
        (TWO_SIZES[0], [*TWO_SIZES, "mmproj-F16.gguf"], None),
        (TWO_SIZES[0], [*TWO_SIZES, "mmproj-model-f16-4B.gguf"], "mmproj-model-f16-4B.gguf"),
    ],
)
def test_in_a_folder(model, others, expected):
    assert next(iter(mmprojs_in_folder(model, {model, *others}, lambda _: False)), None) == expected
