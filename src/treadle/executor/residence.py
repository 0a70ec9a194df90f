"""Frees a model's memory for a sleep, restores it afterwards, and refuses meanwhile what cannot be done."""

from treadle.errors import EngineStateError
from treadle.executor.identity import WeightsIdentity
from treadle.executor.loader import Loader
from treadle.executor.plan import LoadPlan
from treadle.executor.rank_worker import RankWorker


class Residence:
    """Knows whether a model's weights and cache are in memory, and moves them out and back in.

    Each counts as gone before it is freed, and as back only once it is whole. So an interrupted call can be repeated.
    """

    def __init__(self, loader: Loader, identity: WeightsIdentity) -> None:
        self._loader = loader
        self._ranks = loader.ranks
        self._identity = identity
        self._has_cache = True
        self._are_weights_awake = True
        self._are_weights_discarded = False
        # The tensors whose values are not those that the caller last gave or loaded, and why.
        self._lost: dict[str, str] = {}

    @property
    def is_sleeping(self) -> bool:
        return not (self._has_cache and self._are_weights_awake)

    def sleep(self, plan: LoadPlan, discard_weights: bool) -> None:
        self._has_cache = self._are_weights_awake = False
        if discard_weights:
            self._are_weights_discarded = True
            self.note_discarded(self._identity.replaced_names)
            self._identity.forget_replacements()
            self._ranks.call(RankWorker.discard_backend)
        elif not self._are_weights_discarded:
            self._ranks.call(RankWorker.release_cache)
            self._ranks.call(RankWorker.offload_weights, True)
        self._loader.claim(plan, with_weights=not self._are_weights_discarded, with_cache=False)

    def wake_weights(self, plan: LoadPlan) -> None:
        if self._are_weights_awake:
            return
        self._loader.claim(plan, with_weights=True, with_cache=self._has_cache)
        if self._are_weights_discarded:
            if not (self._loader.load_again(plan) and self._identity.are_files_the_same()):
                names = [source.name for weight in plan.whole.weights for source in weight.sources]
                self.note_lost(names, "the checkpoint's files have changed since they were loaded")
            if self._has_cache:
                self._ranks.call(RankWorker.allocate_cache, plan.cache_config)
            self._are_weights_discarded = False
        else:
            self._ranks.call(RankWorker.offload_weights, False)
        self._are_weights_awake = True

    def wake_cache(self, plan: LoadPlan) -> None:
        if self._has_cache:
            return
        self._loader.claim(plan, with_weights=not self._are_weights_discarded, with_cache=True)
        # Discarded weights took the back end with them. `wake_weights` then allocates the cache.
        if not self._are_weights_discarded:
            self._ranks.call(RankWorker.allocate_cache, plan.cache_config)
        self._has_cache = True

    def note_lost(self, names: list[str], cause: str) -> None:
        self._lost |= dict.fromkeys(names, cause)

    def note_discarded(self, replaced_names: list[str]) -> None:
        self.note_lost(replaced_names, "sleep(level=2) discarded what load_weights had given")

    def note_given(self, name: str) -> None:
        self._lost.pop(name, None)

    def require_weights(self) -> None:
        if self._are_weights_discarded:
            raise EngineStateError("the engine has discarded its weights; call wake_up first")

    def require_nothing_lost(self) -> None:
        # A copy, since `load_weights` may be giving tensors on another thread.
        if lost := list(self._lost.items()):
            name, cause = lost[0]
            raise EngineStateError(f"{cause}, so load_weights has to give {len(lost)} more tensors, such as {name}")

    def require_ready(self) -> None:
        if self.is_sleeping:
            raise EngineStateError("the engine is asleep; call wake_up first")
        self.require_nothing_lost()
