"""Which file a label means. The names follow the patterns of each publisher's repositories."""

import random

import pytest

from treadle.checkpoint.hub.gguf_names import matching_models


def split(stem, count=2):
    return [f"{stem}-{part:05}-of-{count:05}.gguf" for part in range(1, count + 1)]


def typed(pattern, types):
    return [pattern.format(each) for each in types.split()]


GEMMA_3 = ["gemma-3-4b-it-q4_0.gguf", "mmproj-model-f16-4B.gguf", "README.md"]
GEMMA_4 = ["gemma-4-E2B_q4_0-it.gguf", "gemma-4-E2B-it-mmproj.gguf"]
QWEN = [
    *typed("qwen2.5-7b-instruct-{}.gguf", "q2_k q3_k_m q5_0"),
    *split("qwen2.5-7b-instruct-q4_0"),
    *split("qwen2.5-7b-instruct-q5_0"),
    *split("qwen2.5-7b-instruct-fp16", 4),
]
THE_BLOKE = typed("llama-2-7b-chat.{}.gguf", "Q2_K Q4_0 Q4_K_M Q4_K_S Q8_0")
BARTOWSKI = [
    *typed("Llama-3.2-1B-Instruct-{}.gguf", "IQ4_XS Q4_0 Q4_0_4_4 Q4_0_8_8 Q4_K_L Q4_K_M Q6_K_L Q8_0 bf16 imatrix"),
    "Llama-3.2-1B-Instruct.imatrix",
]
UNSLOTH = [
    *typed("gemma-4-31B-it-{}.gguf", "Q4_0 UD-Q4_K_M UD-Q4_K_XL UD-Q8_K_XL MXFP4_MOE"),
    *split("Q4_K_M/gemma-4-31B-it-Q4_K_M"),
    *split("BF16/gemma-4-31B-it-BF16"),
    *split("UD-IQ1_S/gemma-4-31B-it-UD-IQ1_S", 3),
    *typed("MTP/gemma-4-31B-it-{}-MTP.gguf", "Q4_0 Q8_0 F16"),
    *typed("mmproj-{}.gguf", "BF16 F16 F32"),
    *("mtp-gemma-4-31B-it-Q8_0.gguf", "imatrix_unsloth.gguf"),
]
MRADERMACHER = [
    *typed("gemma-3-4b-it-qat-q4_0-unquantized.{}.gguf", "i1-Q4_K_M i1-Q2_K_S i1-IQ3_XXS Q8_0 mmproj-Q8_0 mmproj-f16"),
    "gemma-3-4b-it-qat-q4_0-unquantized.imatrix.gguf",
]
# Whole models that keep their layer for multi-token prediction, and that layer alone.
WITH_MTP = [*typed("ornith-9b-mtp-kl-{}.gguf", "Q8_0 Q4_K_M"), *typed("mtp-o-{}.gguf", "Q8_0 F16")]


@pytest.mark.parametrize(
    ("names", "label", "expected"),
    [
        (GEMMA_3, "Q4_0", "gemma-3-4b-it-q4_0.gguf"),
        (GEMMA_3, "F16", None),
        (GEMMA_3, "latest", "gemma-3-4b-it-q4_0.gguf"),
        (GEMMA_4, "Q4_0", "gemma-4-E2B_q4_0-it.gguf"),
        (["gemma-3-4b-it-qat-Q4_0.gguf"], "q4_0", "gemma-3-4b-it-qat-Q4_0.gguf"),
        (["gemma_q4_0_it.gguf"], "Q4_0", "gemma_q4_0_it.gguf"),
        (QWEN, "Q4_0", split("qwen2.5-7b-instruct-q4_0")),
        (QWEN, "Q5_0", "qwen2.5-7b-instruct-q5_0.gguf"),
        (QWEN, "F16", split("qwen2.5-7b-instruct-fp16", 4)),
        (QWEN, "qwen2.5-7b-instruct-q5_0-00002-of-00002.gguf", split("qwen2.5-7b-instruct-q5_0")),
        (QWEN, "latest", None),
        (split("M-Q4_0", 3)[:2], "Q4_0", None),
        (THE_BLOKE, "Q4_0", "llama-2-7b-chat.Q4_0.gguf"),
        (THE_BLOKE, "latest", "llama-2-7b-chat.Q4_K_M.gguf"),
        (THE_BLOKE, "Q4_K", None),
        (THE_BLOKE, "Q4", None),
        (["Phi-3-mini-4k-instruct-q4.gguf"], "Q4", "Phi-3-mini-4k-instruct-q4.gguf"),
        (BARTOWSKI, "Q4_0", "Llama-3.2-1B-Instruct-Q4_0.gguf"),
        (BARTOWSKI, "Q4_0_4_4", "Llama-3.2-1B-Instruct-Q4_0_4_4.gguf"),
        (BARTOWSKI, "Llama-3.2-1B-Instruct-Q8_0.gguf", "Llama-3.2-1B-Instruct-Q8_0.gguf"),
        (BARTOWSKI, "Q6_K", None),
        (BARTOWSKI, "Q4_XS", None),
        (BARTOWSKI, "F16", None),
        (["M-Q4_0_4_4.gguf", "Q4_0/M-Q4_0_8_8.gguf"], "Q4_0", None),
        (UNSLOTH, "Q4_0", "gemma-4-31B-it-Q4_0.gguf"),
        (UNSLOTH, "UD-Q4_K_XL", "gemma-4-31B-it-UD-Q4_K_XL.gguf"),
        (UNSLOTH, "Q4_K_XL", "gemma-4-31B-it-UD-Q4_K_XL.gguf"),
        (UNSLOTH, "Q4_K_M", split("Q4_K_M/gemma-4-31B-it-Q4_K_M")),
        (UNSLOTH, "IQ1_S", split("UD-IQ1_S/gemma-4-31B-it-UD-IQ1_S", 3)),
        (UNSLOTH, "BF16", split("BF16/gemma-4-31B-it-BF16")),
        (UNSLOTH, "MXFP4", "gemma-4-31B-it-MXFP4_MOE.gguf"),
        (UNSLOTH, "Q8_0", None),
        (UNSLOTH, "Q8_K", None),
        (UNSLOTH, "F16", None),
        (["gpt-oss-20b-mxfp4.gguf"], "MXFP4_MOE", "gpt-oss-20b-mxfp4.gguf"),
        (MRADERMACHER, "Q4_K_M", "gemma-3-4b-it-qat-q4_0-unquantized.i1-Q4_K_M.gguf"),
        (MRADERMACHER, "i1-Q4_K_M", "gemma-3-4b-it-qat-q4_0-unquantized.i1-Q4_K_M.gguf"),
        (MRADERMACHER, "Q8_0", "gemma-3-4b-it-qat-q4_0-unquantized.Q8_0.gguf"),
        (MRADERMACHER, "Q4_0", None),
        (MRADERMACHER, "Q2_K", None),
        (["Q4_K_M/model.gguf", "Q8_0/model.gguf"], "Q8_0", "Q8_0/model.gguf"),
        (WITH_MTP, "Q8_0", "ornith-9b-mtp-kl-Q8_0.gguf"),
        (WITH_MTP, "F16", None),
        (["M-Q6_K-PT-MTP.gguf", "M-Q6_K-MTP.gguf"], "Q6_K", "M-Q6_K-MTP.gguf"),
        (["M-mtp-Q8_0.gguf", "M-Instruct-Q8_0.gguf"], "Q8_0", "M-Instruct-Q8_0.gguf"),
        (["M-IQ4_XS-imatrix.gguf", "M-f16-imatrix.gguf"], "IQ4_XS", "M-IQ4_XS-imatrix.gguf"),
        (["M-IQ4_XS-imatrix.gguf", "M-f16-imatrix.gguf"], "F16", None),
        (["draft-M-Q4_0.gguf", "M-Q8_0.gguf"], "Q4_0", None),
        (["draft-M-Q4_0.gguf"], "Q4_0", "draft-M-Q4_0.gguf"),
        (["M-APEX-I-Compact.gguf", "M-APEX-Compact.gguf"], "compact", "M-APEX-Compact.gguf"),
    ],
)
def test_a_label_finds_its_file_in_any_order(names, label, expected):
    expected = [] if expected is None else [[expected] if isinstance(expected, str) else expected]
    for seed in range(3):
        assert matching_models(random.Random(seed).sample(names, len(names)), label)[:1] == expected
