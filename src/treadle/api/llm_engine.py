"""The engine with its tokenizer, stepped by the caller."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

from treadle.api.cut_off import warn_if_cut_off
from treadle.api.loading import DRAW_DEFAULTS, load
from treadle.api.replacing import replace_weights
from treadle.config import CacheConfig, EngineArgs
from treadle.engine.core import EngineCore
from treadle.engine.handle import GenerationHandle
from treadle.engine.lifecycle import Lifecycle
from treadle.engine.observer import EngineStats
from treadle.engine.sleep import PauseMode, Sleep
from treadle.engine.speculation.draft_model import ModelDrafter
from treadle.errors import EngineStateError
from treadle.executor.cores import Cores
from treadle.executor.loader import LoadRequest
from treadle.executor.new_weights import NamedTensors
from treadle.frontend.front_end import FrontEnd
from treadle.inputs import PromptType
from treadle.lora.request import LoRARequest
from treadle.outputs import GenerationStatus, RequestOutput
from treadle.pooling_params import PoolingParams
from treadle.sampling_params import SamplingParams
from treadle.text.tokenizer import Tokenizer

logger = logging.getLogger("treadle")


class LLMEngine:
    """A loaded model with its `front_end`, which makes requests, and its `core`, which serves them."""

    def __init__(self, args: EngineArgs, *, _cores: Cores | None = None, _request: LoadRequest | None = None) -> None:
        self.args = args = args.replace()
        self._model = model = load(args, _cores, _request)
        self.load_request = model.request
        self.processor = model.processor
        self.infer_engine = model.executor
        self.front_end = FrontEnd(args, model.processor, model.traits, model.executor, model.sight, model.pooling)
        self.core = EngineCore(
            model.executor,
            model.traits,
            self.front_end.vocabulary,
            args.scheduler_config(),
            model.drafter,
            args.max_grammar_mask_seconds,
            args.disk_cache_config(),
            model.sight,
            args.max_loras,
        )
        draft_models = [model.drafter.executor] if isinstance(model.drafter, ModelDrafter) else []
        self.lifecycle = Lifecycle(self.core, model.sight)
        self.sleeper = Sleep(self.lifecycle, [model.executor, *draft_models])
        logger.info("%s: %s", args.model, self.infer_engine.describe())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    @property
    def max_model_len(self) -> int:
        return self.infer_engine.max_model_len

    @property
    def stats(self) -> EngineStats:
        return replace(self.core.stats)

    def get_tokenizer(self) -> Tokenizer:
        return self.processor.get_tokenizer()

    def get_default_sampling_params(self, /, **values: Any) -> SamplingParams:
        """The model's own defaults, from generation_config.json, under the values given."""
        defaults = dict(self._model.sampling_defaults)
        if values.get("num_beams") not in (None, 1):
            # Beam search does not draw, and would refuse these.
            defaults = {name: value for name, value in defaults.items() if name not in DRAW_DEFAULTS}
        given = {name: value for name, value in values.items() if value is not None or name == "max_tokens"}
        return SamplingParams(**{**defaults, **given})

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        priority: int = 0,
        *,
        lora_request: LoRARequest | None = None,
    ) -> GenerationHandle:
        adapter = self.front_end.adapters.resolve(lora_request)
        if isinstance(params, PoolingParams):
            request = self.front_end.pooling.make_request(request_id, prompt, params, priority)
        else:
            request = self.front_end.make_request(request_id, prompt, params, priority)
        return self.core.submit(request.with_adapter(adapter, lora_request))

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Unknown and finished ids are passed over."""
        for request_id in [request_ids] if isinstance(request_ids, str) else request_ids:
            if handle := self.core.find(request_id):
                handle.cancel()

    def has_unfinished_requests(self) -> bool:
        return self.core.num_unfinished > 0

    def get_num_unfinished_requests(self) -> int:
        return self.core.num_unfinished

    def step(self) -> list[RequestOutput]:
        """Runs batches until some request has news, or nothing can be scheduled.

        A request with `PoolingParams` gives a `PoolingRequestOutput`, or nothing if it was stopped.
        """
        # Whoever ended a request since the last step has its handle, and expects no more of it here.
        self.core.take_news()
        while (handles := self.core.step()) is not None:
            outputs: list[Any] = []
            for handle in handles:
                if handle.request.pooling:
                    if handle.status is GenerationStatus.FINISHED:
                        outputs.append(handle.pooled_output())
                elif output := handle.next_output():
                    warn_if_cut_off(output, handle.request.params)
                    outputs.append(output)
            if outputs:
                return outputs
        return []

    def fingerprint(self, *extras: object) -> str:
        """Identifies all that a greedy or seeded answer depends on, apart from its request.

        `extras` are further settings of the caller's that should count, as values that JSON can hold.
        """
        return self._model.fingerprint(*extras)

    def load_weights(self, weights: NamedTensors) -> None:
        """Replaces tensors by their checkpoint names, all or none, and clears the prefix cache.

        Unfinished requests must have been kept by `sleep`. They compute their tokens again with the new weights.
        """
        replace_weights(self.lifecycle, weights)

    def sleep(self, level: int = 1, mode: PauseMode = "abort", reset_connector: bool = True) -> None:
        """Level 0 stops the steps, 1 also frees the KV cache, and 2 the weights too. New requests queue.

        Unfinished ones are aborted, are run to their ends within this call, or are kept. `reset_connector` has no
        effect, since the prefix cache on disk knows which weights its files are of.
        """
        is_draining = self.sleeper.begin(level, mode)
        while is_draining():
            self.core.step()
        self.sleeper.finish(level, clear_cache=False)

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Takes back "weights", "kv_cache" or, by default, both. Returns whether the engine is serving again."""
        return self.sleeper.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self.sleeper.is_asleep

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks an adapter now, which its first request would otherwise wait for."""
        return self.front_end.adapters.resolve(lora_request) is not None

    def remove_lora(self, lora_id: int) -> bool:
        """Frees an adapter's memory. Requests that have it go on with it."""
        adapters = self.front_end.adapters.remove(lora_id)
        for adapter in adapters:
            self.core.release_adapter(adapter)
        return bool(adapters)

    def list_loras(self) -> set[int]:
        """The ids of the adapters that are in memory."""
        return self.front_end.adapters.ids()

    def pin_lora(self, lora_id: int) -> bool:
        """Keeps an adapter in memory until it is removed."""
        return self.front_end.adapters.pin(lora_id)

    def reset_cache(self, config: CacheConfig) -> None:
        self.core.require_open()
        with self.lifecycle.idle("reset the cache"):
            self.infer_engine.reset_cache(config)

    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        """Returns False and does nothing while requests are unfinished, unless `sleep` has kept them.

        With `reset_running_requests`, vLLM would compute those again. That could not change their answers here.
        With `reset_connector`, the files in `prefix_cache_dir` are deleted too, whichever model they are of.
        """
        try:
            with self.lifecycle.idle("reset the prefix cache"):
                if reset_connector:
                    self.lifecycle.clear_disk()
                return True
        except EngineStateError:
            if reset_running_requests:
                logger.warning("the prefix cache was not reset: reset_running_requests is not supported")
            return False

    def close(self) -> None:
        """Stops unfinished requests, finishes any writes to disk, and frees the weights, the cache and the threads."""
        self.lifecycle.close()
