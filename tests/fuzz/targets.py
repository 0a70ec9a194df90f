"""The fuzzer's targets, by the names that its command takes."""

from tests.fuzz.adapter_targets import GgufAdapter, PeftAdapter
from tests.fuzz.answer_targets import Answers
from tests.fuzz.cache_targets import PrefixCache, WeightCache
from tests.fuzz.gguf_targets import GgufHeader, GgufModel, GgufVocabulary, Mmproj
from tests.fuzz.results_target import BulkResults

TARGETS = {
    "gguf-header": GgufHeader,
    "gguf-vocabulary": GgufVocabulary,
    "gguf-model": GgufModel,
    "mmproj": Mmproj,
    "peft-adapter": PeftAdapter,
    "gguf-adapter": GgufAdapter,
    "answers": Answers,
    "prefix-cache": PrefixCache,
    "weight-cache": WeightCache,
    "bulk-results": BulkResults,
}
