"""Treadle: fast, exact LLM inference on the CPU. These names are its public interface."""

from treadle.api.async_llm import AsyncLLM, AsyncLLMEngine
from treadle.api.llm import LLM
from treadle.api.llm_engine import LLMEngine
from treadle.api.token_generator import TokenGenerator
from treadle.config import (
    AsyncEngineArgs,
    CacheConfig,
    CacheEvictionConfig,
    DistConfig,
    EngineArgs,
    ModelConfig,
    PoolerConfig,
)
from treadle.engine.handle import GenerationHandle
from treadle.errors import CheckpointError, ConfigError, EngineStateError, InvalidRequestError, TreadleError
from treadle.executor.infer_engine import InferEngine
from treadle.inputs import PromptType, TextPrompt, TokensPrompt
from treadle.models import register_model
from treadle.ops import ModelInputs, SampledTokens, SamplingInputs
from treadle.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    GenerationStatus,
    Logprob,
    PoolingOutput,
    PoolingRequestOutput,
    RequestMetrics,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from treadle.pooling_params import PoolingParams
from treadle.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams, StructuredOutputsParams
from treadle.text.processor import Processor, register_processor
from treadle.version import __version__
from treadle.vllm_compat import add_import_paths as _add_vllm_import_paths

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CacheConfig",
    "CacheEvictionConfig",
    "CheckpointError",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "DistConfig",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EngineArgs",
    "EngineStateError",
    "GenerationHandle",
    "GenerationStatus",
    "InferEngine",
    "InvalidRequestError",
    "LLMEngine",
    "Logprob",
    "ModelConfig",
    "ModelInputs",
    "PoolerConfig",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequestOutput",
    "Processor",
    "PromptType",
    "RequestMetrics",
    "RequestOutput",
    "RequestOutputKind",
    "SampledTokens",
    "SamplingInputs",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokenGenerator",
    "TokensPrompt",
    "TreadleError",
    "__version__",
    "register_model",
    "register_processor",
]

_add_vllm_import_paths()
