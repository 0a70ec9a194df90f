"""Fills the ranks' weights from their checkpoint: out of the cache on disk, or by packing and perhaps calibrating."""

import hashlib
import logging
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from treadle.executor.calibration import Calibration, run_calibration
from treadle.executor.identity import hash_files
from treadle.executor.memory import format_size
from treadle.executor.plan import LoadPlan
from treadle.executor.rank_worker import RankWorker, Selection
from treadle.executor.ranks.base import Ranks
from treadle.executor.weight_cache import LAYOUT_VERSION
from treadle.models import family_source_hash
from treadle.progress import progress_bar
from treadle.quant.choice import has_quantised_matrices
from treadle.quant.formats import FORMATS
from treadle.version import __version__

logger = logging.getLogger("treadle")

# For the progress bar, a pass over the checkpoint is made in this many calls.
_NUM_SHARES = 24


def fill_weights(
    ranks: Ranks, plan: LoadPlan, hf_config: Mapping[str, Any], calibration: Calibration | None, cache_bytes: int
) -> None:
    """`cache_bytes` bounds the cache on disk."""
    key = _key(ranks, plan, hf_config, calibration) if _uses_cache(ranks, plan, cache_bytes) else None
    if key and _restore(ranks, key):
        # Vectors are too small to be worth saving.
        ranks.call(RankWorker.read_tensors, "all but matrices")
        ranks.call(RankWorker.close_checkpoint)
        return
    if calibration:
        _pack_and_calibrate(ranks, plan, calibration)
    else:
        ranks.call(RankWorker.read_tensors, "all")
    files_were_unchanged = all(ranks.call(RankWorker.close_checkpoint))
    if key and files_were_unchanged:
        saves_in_background = _is_only_repacked(plan) and ranks.are_in_this_process
        save = RankWorker.start_saving_weights if saves_in_background else RankWorker.save_weights
        ranks.call(save, key, cache_bytes)


def _is_only_repacked(plan: LoadPlan) -> bool:
    """Whether the weights keep their stored codes. Packing is then quicker than hashing or saving them."""
    return all(FORMATS[part.format].stored_type for weight in plan.whole.weights for part in plan.formats.parts(weight))


def _uses_cache(ranks: Ranks, plan: LoadPlan, cache_bytes: int) -> bool:
    """Only quantised weights do, since dense ones pack about as fast as a saved copy could be checked."""
    if not cache_bytes or not has_quantised_matrices(plan.whole.weights, plan.formats):
        return False
    weight_bytes = sum(rank.weight_bytes for rank in plan.ranks)
    if weight_bytes >= cache_bytes:
        logger.info("the packed weights (%s) exceed weight_cache_bytes, and are not saved", format_size(weight_bytes))
        return False
    return all(ranks.call(RankWorker.has_weight_cache))


def _key(ranks: Ranks, plan: LoadPlan, hf_config: Mapping[str, Any], calibration: Calibration | None) -> str:
    """Covers all that decides the packed bytes. Through calibration, each rank's depend on those of all the others."""
    weights = [weight for rank in plan.ranks for weight in rank.stage.weights]
    files = ranks.call(RankWorker.loaded_files)
    pooler = plan.whole.model.pooler
    source_hash = family_source_hash(hf_config)
    settings = (
        __version__,
        LAYOUT_VERSION,
        files if _is_only_repacked(plan) else hash_files(ranks, files),
        hf_config,
        # Some kinds of rope depend on max_model_len.
        plan.whole.ropes,
        [rank.stage.indices for rank in plan.ranks],
        weights,
        [plan.formats.parts(weight) for weight in weights],
        calibration,
        # It decides which rows the matrices observe.
        *([pooler] if pooler and calibration else []),
        # Calibration runs the code of a family that the user has registered.
        *([source_hash] if source_hash and calibration else []),
    )
    return hashlib.sha256(repr(settings).encode()).hexdigest()


def _restore(ranks: Ranks, key: str) -> bool:
    """Restores all ranks or none, since calibration starts from weights that are not calibrated."""
    restored = ranks.call(RankWorker.restore_weights, key)
    if any(restored) and not all(restored):
        ranks.call(RankWorker.clear_weights)
    return all(restored)


def _pack_and_calibrate(ranks: Ranks, plan: LoadPlan, calibration: Calibration) -> None:
    """The model that calibrates is quantised already, so this takes no more memory than running it does."""
    logger.info("calibrating %s", plan.formats.default)
    work = chain(
        _read_in_shares(ranks, "all"),
        _observe_and_scale(ranks, plan, calibration),
        _read_in_shares(ranks, "calibrated"),
    )
    with progress_bar("Calibrating", 2 * _NUM_SHARES + calibration.num_steps(plan.whole)) as show:
        for done, _ in enumerate(work, 1):
            show(done)


def _observe_and_scale(ranks: Ranks, plan: LoadPlan, calibration: Calibration) -> Iterator[None]:
    ranks.call(RankWorker.start_observing)
    yield from run_calibration(ranks, plan.whole, calibration)
    ranks.call(RankWorker.scale_inputs)


def _read_in_shares(ranks: Ranks, selection: Selection) -> Iterator[None]:
    for share in range(_NUM_SHARES):
        ranks.call(RankWorker.read_tensors, selection, slice(share, None, _NUM_SHARES))
        yield
