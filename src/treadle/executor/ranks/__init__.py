"""Chooses the back end, and where the ranks live: on the caller's thread, on threads, in processes or on Ray."""

import re
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from treadle.config import DistConfig
from treadle.errors import ConfigError
from treadle.executor.cores import Cores
from treadle.executor.rank_worker import RankWorker
from treadle.executor.ranks.base import Ranks
from treadle.executor.ranks.threads import OneRank, ThreadRanks
from treadle.models.model import Stage


def _require_extra(extra: str, purpose: str) -> None:
    if not (find_spec(extra) and find_spec("torch") and find_spec("psutil")):
        raise ConfigError(f"{purpose} needs Treadle's extra {extra!r}: pip install '.[{extra}]' in its source folder")


def check_device_for_ray(device: str) -> None:
    if device == "auto" or ":" in device:
        raise ConfigError(f"Ray reserves and chooses the GPUs, so give device='cpu' or 'cuda', not {device!r}")


def settle_backend(config: DistConfig, device: str) -> tuple[DistConfig, str]:
    """Replaces "auto" in both, and refuses what cannot run."""
    if config.distributed_executor_backend == "ray":
        check_device_for_ray(device)
    if device == "auto":
        device = "cpu"
        if config.backend != "native" and find_spec("torch"):
            from treadle.backends.torch.devices import best_device

            device = best_device()
    if not re.fullmatch(r"[a-z]+(:[0-9]{1,3})?", device):
        raise ConfigError(f"device={device!r} is not supported; choose 'cpu', or a torch device such as 'cuda'")
    if config.backend == "auto":
        config = replace(config, backend="native" if device == "cpu" else "torch")
    on_ray = config.distributed_executor_backend == "ray"
    has_stages = config.pipeline_parallel_size > 1
    if config.backend == "native" and device != "cpu":
        raise ConfigError(f"backend='native' runs on the CPU, not on device={device!r}")
    if config.backend == "native" and config.tensor_parallel_size > 1 and (on_ray or has_stages):
        raise ConfigError("on the native back end, tensor_parallel_size cannot go with Ray or with pipeline stages")
    if on_ray:
        _require_extra("ray", "distributed_executor_backend='ray'")
    elif has_stages:
        _require_extra("torch", "pipeline_parallel_size")
    elif config.backend == "torch":
        _require_extra("torch", f"the torch back end (device={device!r})")
    return config, device


def start_ranks(stages: Sequence[Stage], config: DistConfig, device: str, cores: Cores) -> Ranks:
    if config.distributed_executor_backend == "ray":
        from treadle.executor.ranks.ray import RayRanks

        return RayRanks(stages, config, device)
    if len(stages) == 1:
        return OneRank(stages[0], config, device, cores)
    if config.backend == "native" and config.pipeline_parallel_size == 1:
        return ThreadRanks(stages, config)
    from treadle.executor.ranks.processes import ProcessRanks

    return ProcessRanks(stages, config, device)


def introduce(ranks: Ranks) -> None:
    """Connects ranks that live in different processes with each other."""
    if ranks.count > 1 and not isinstance(ranks, ThreadRanks):
        (rendezvous,) = ranks.call(RankWorker.open_rendezvous, only=[0])
        ranks.call(RankWorker.join, rendezvous)
