"""The engine's arguments, and the narrower configurations that its parts take."""

from treadle.config.engine_args import AsyncEngineArgs, EngineArgs
from treadle.config.parts import (
    BackendName,
    CacheConfig,
    CacheEvictionConfig,
    CacheFormat,
    CacheType,
    DiskCacheConfig,
    DistConfig,
    ExecutorName,
    LogprobsMode,
    ModelConfig,
    PoolerConfig,
    SchedulerConfig,
    SpeculativeConfig,
    WeightFormat,
)
from treadle.config.vllm_args import VLLM_ARGS

__all__ = [
    "VLLM_ARGS",
    "AsyncEngineArgs",
    "BackendName",
    "CacheConfig",
    "CacheEvictionConfig",
    "CacheFormat",
    "CacheType",
    "DiskCacheConfig",
    "DistConfig",
    "EngineArgs",
    "ExecutorName",
    "LogprobsMode",
    "ModelConfig",
    "PoolerConfig",
    "SchedulerConfig",
    "SpeculativeConfig",
    "WeightFormat",
]
