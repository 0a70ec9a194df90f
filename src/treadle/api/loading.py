"""Loads all that an engine needs: the weights, the tokenizer, the sampling defaults and a drafter."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from treadle.checkpoint import open_checkpoint, repository_of
from treadle.checkpoint.vision import open_named_mmproj
from treadle.config import EngineArgs, SpeculativeConfig
from treadle.decoding.rules import ModelTraits
from treadle.engine.speculation.draft_model import ModelDrafter
from treadle.engine.speculation.drafter import Drafter
from treadle.engine.speculation.ngram import NgramDrafter
from treadle.engine.speculation.predictor import PredictorDrafter
from treadle.errors import CheckpointError, ConfigError, InvalidRequestError
from treadle.executor.capabilities import Capabilities, capabilities_of
from treadle.executor.cores import Cores
from treadle.executor.footprint import draft_model_bytes
from treadle.executor.infer_engine import FINGERPRINT_DIGITS, InferEngine, load_executor, request_for
from treadle.executor.loader import LoadRequest
from treadle.executor.sight import Sight
from treadle.models import build_model, text_config
from treadle.pooling_recipe import PoolingRecipe
from treadle.quant.choice import Formats
from treadle.sampling_params import SamplingParams
from treadle.text.answers.dialects import check_parser_names
from treadle.text.loading import load_tokenizer
from treadle.text.processor import Processor, make_processor
from treadle.text.tokenizer import Tokenizer

DRAW_DEFAULTS = ("temperature", "top_p", "top_k", "min_p")
_SHARED_WITH_DRAFT_MODEL = (
    "backend",
    "device",
    "download_dir",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "hf_token",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_threads",
    "weight_cache_bytes",
)


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A model in memory, with all that came with its weights."""

    args: EngineArgs
    request: LoadRequest
    executor: InferEngine
    processor: Processor
    sight: Sight
    traits: ModelTraits
    # From generation_config.json, as keywords of `SamplingParams`.
    sampling_defaults: Mapping[str, Any]
    drafter: Drafter | None
    # None if the model only generates.
    pooling: PoolingRecipe | None

    def fingerprint(self, *extras: object) -> str:
        """Extends the executor's fingerprint to all else that decides an answer, and to `extras`, which are JSON.

        Like that one it may take long at first, and may run beside steps. A drafter never changes an answer.
        """
        executors_own = self.executor.fingerprint()
        tokenizer = self.traits.tokenizer
        processor_type = type(self.processor)
        settings = {
            "executor": executors_own,
            "tokenizer": tokenizer.codec.digest(),
            "special_tokens": tokenizer.special_tokens_map,
            "chat_templates": [tokenizer.chat_template, _template_for_tools(tokenizer)],
            "processor": f"{processor_type.__module__}.{processor_type.__qualname__}",
            "eos_ids": sorted(self.traits.eos_ids),
            "generation_config": self.args.generation_config,
            "sampling_defaults": dict(self.sampling_defaults),
            "max_model_len": self.executor.max_model_len,
            "max_logprobs": self.args.max_logprobs,
            "reasoning_parser": self.args.reasoning_parser,
            "trust_special_tokens": self.args.trust_special_tokens,
            "seed": self.args.seed,
            "extras": extras,
        }
        if self.args.mm_processor_kwargs or self.sight.replacements:
            settings["images"] = [self.args.mm_processor_kwargs, self.sight.replacements]
        if self.traits.suppressed_ids:
            settings["suppressed_ids"] = self.traits.suppressed_ids
        if self.args.logprobs_mode != EngineArgs.logprobs_mode:
            settings["logprobs_mode"] = self.args.logprobs_mode
        if self.pooling:
            settings["pooling"] = repr((self.pooling, self.args.pooler()))
        if mmproj_hash := self.sight.named_mmproj_hash():
            settings["mmproj"] = mmproj_hash
        # Keys are not sorted, since a template may write a variable's keys in their order.
        digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()
        return executors_own[:-FINGERPRINT_DIGITS] + digest[:FINGERPRINT_DIGITS]


def load_request_for(args: EngineArgs) -> LoadRequest:
    """Settles what is to be loaded. Of a model in safetensors, it needs only the small files."""
    # The quick checks come before the weights, which may have to be downloaded.
    check_parser_names(args.reasoning_parser)
    return request_for(open_checkpoint(repository_of(args)), args)


def load(args: EngineArgs, cores: Cores | None = None, request: LoadRequest | None = None) -> LoadedModel:
    """`request` is what `load_request_for` gave for these arguments, if the caller has it already."""
    request = replace(request or load_request_for(args), cores=cores or Cores())
    checkpoint, hf_config = request.checkpoint, request.hf_config
    assert checkpoint
    pooling = request.options.demand.pooling
    model = build_model(hf_config, pooling=pooling)
    defaults = _sampling_defaults(checkpoint.generation_config) if args.generation_config == "auto" else {}
    tokenizer = load_tokenizer(args)
    processor = make_processor(hf_config["model_type"], tokenizer)
    vocab_size = min(len(tokenizer), model.vocab_size)
    declared_eos_ids = _declared_eos_ids(tokenizer, hf_config, text_config(hf_config), checkpoint.generation_config)
    eos_ids = frozenset(each for each in declared_eos_ids if 0 <= each < vocab_size)
    suppressed_ids = _suppressed_ids(checkpoint.generation_config, vocab_size)
    named_vision = open_named_mmproj(checkpoint, hf_config, args.mmproj) if args.mmproj else None

    # A model with a pooler has nothing to draft.
    speculation = None if model.pooler else args.speculation()
    drafter: Drafter | None
    if speculation and speculation.uses_predictor:
        executor = load_executor(InferEngine, request)
        drafter = PredictorDrafter(executor, vocab_size, speculation)
    elif speculation and speculation.model:
        draft_request = _draft_request(args, speculation, request, tokenizer, vocab_size)
        executor, draft_executor = _load_with_draft_model(request, draft_request)
        drafter = ModelDrafter(draft_executor, vocab_size, speculation, args.max_num_batched_tokens)
    else:
        executor = load_executor(InferEngine, request)
        drafter = NgramDrafter(speculation) if speculation else None
    return LoadedModel(
        args=args,
        request=request,
        executor=executor,
        processor=processor,
        sight=Sight(args, request, executor, tokenizer, named_vision),
        traits=ModelTraits(tokenizer, vocab_size, eos_ids, args.max_logprobs, suppressed_ids, args.logprobs_mode),
        sampling_defaults=defaults,
        drafter=drafter,
        pooling=pooling,
    )


def _template_for_tools(tokenizer: Tokenizer) -> str | None:
    try:
        return tokenizer.get_chat_template(tools=[{"type": "function"}])
    # The model has no template.
    except InvalidRequestError:
        return None


def _declared_eos_ids(tokenizer: Tokenizer, *configs: Mapping[str, Any]) -> set[int]:
    candidates = [tokenizer.eos_token_id]
    for config in configs:
        declared = config.get("eos_token_id")
        candidates += declared if isinstance(declared, list) else [declared]
    return {each for each in candidates if isinstance(each, int)}


def _suppressed_ids(generation_config: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """Without these, Gemma 4 12B now and then writes the markers of images and sound into its text."""
    declared = generation_config.get("suppress_tokens") or []
    if not isinstance(declared, list) or not all(type(each) is int for each in declared):
        raise CheckpointError("the model's suppress_tokens (generation_config.json) is not a list of ids")
    return tuple(sorted({each for each in declared if 0 <= each < vocab_size}))


def _sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: generation_config.get(name) for name in (*DRAW_DEFAULTS, "repetition_penalty")}
    defaults["max_tokens"] = generation_config.get("max_new_tokens")
    defaults = {name: value for name, value in defaults.items() if value is not None}
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise CheckpointError(f"in the model's sampling defaults (generation_config.json), {error}") from None
    return defaults


def draft_args_for(args: EngineArgs, speculation: SpeculativeConfig, backend: Capabilities) -> EngineArgs:
    quantization = speculation.quantization
    # Its format cannot change an answer, so it is quantised where that is possible.
    if quantization is None and backend.has_quantised_weights:
        quantization = "q8"
    shared = {name: getattr(args, name) for name in _SHARED_WITH_DRAFT_MODEL}
    if args.calibration == "none":
        shared["calibration"] = "none"
    return EngineArgs(
        str(speculation.model), revision=speculation.revision, quantization=quantization, runner="generate", **shared
    )


def _draft_request(
    args: EngineArgs, speculation: SpeculativeConfig, target: LoadRequest, tokenizer: Tokenizer, vocab_size: int
) -> LoadRequest:
    """Checks the draft model, before any weights are read."""
    draft_args = draft_args_for(args, speculation, capabilities_of(target.options.dist))
    request = request_for(open_checkpoint(repository_of(draft_args)), draft_args)
    has_all_ids = build_model(request.hf_config).vocab_size >= vocab_size
    if not (has_all_ids and _same_vocabulary(tokenizer, load_tokenizer(draft_args))):
        raise ConfigError(f"the draft model {speculation.model} has another vocabulary than {args.model}")
    return replace(request, engine=target.engine, cores=target.cores)


def _load_with_draft_model(request: LoadRequest, draft_request: LoadRequest) -> tuple[InferEngine, InferEngine]:
    """The target comes first and leaves room for the draft model, which then fits itself in beside the target."""
    draft_bytes = draft_model_bytes(
        build_model(draft_request.hf_config),
        Formats(draft_request.options.weight_format or "bf16"),
        request.options.demand,
        capabilities_of(draft_request.options.dist),
    )
    target = load_executor(InferEngine, _with_demand(request, draft_bytes=draft_bytes))
    try:
        # A GPU reports only the memory that is free, so there the target is counted already.
        target_bytes = target.weight_bytes + target.plan.cache_bytes if request.device == "cpu" else 0
        cache_tokens = target.plan.cache.num_blocks * target.plan.cache.block_size
        draft_request = _with_demand(draft_request, target_bytes=target_bytes, target_cache_tokens=cache_tokens)
        return target, load_executor(InferEngine, draft_request)
    except BaseException:
        target.close()
        raise


def _with_demand(request: LoadRequest, **changes: Any) -> LoadRequest:
    demand = replace(request.options.demand, **changes)
    return replace(request, options=replace(request.options, demand=demand))


def _same_vocabulary(first: Tokenizer, second: Tokenizer) -> bool:
    """Added tokens aside: sizes of one family differ in those, and a wrong guess at one does no harm."""
    added = {index for each in (first, second) for index in each.codec.added_tokens}
    differing = first.get_vocab().items() ^ second.get_vocab().items()
    return all(index in added for _, index in differing)
