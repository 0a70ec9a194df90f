"""Reads the modules after the Transformer, which make one vector of its output."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from treadle.checkpoint.classifiers import answering_recipe, numbered_labels
from treadle.checkpoint.sentence_transformers.modules import MODULES, Module
from treadle.checkpoint.sentence_transformers.settings import Settings
from treadle.errors import CheckpointError
from treadle.ops import Activation, PoolingMode
from treadle.pooling_recipe import DenseStep, NormStep, PoolingRecipe

# Each mode by its name, and by its flag in the files of older versions. Flagged modes are joined in this order.
_MODES: tuple[tuple[str, str, PoolingMode], ...] = (
    ("cls", "pooling_mode_cls_token", "first"),
    ("max", "pooling_mode_max_tokens", "max"),
    ("mean", "pooling_mode_mean_tokens", "mean"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_length"),
    ("weightedmean", "pooling_mode_weightedmean_tokens", "weighted_mean"),
    ("lasttoken", "pooling_mode_lasttoken", "last"),
)
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": "none",
    "Tanh": "tanh",
    "GELU": "gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
# The library's name for the vector, as it goes from module to module.
_VECTOR = "sentence_embedding"


def read_pooling_head(folder: Path, modules: Sequence[Module], gives_scores: bool) -> PoolingRecipe:
    """Pooling, any number of Dense and LayerNorm, and then Normalize or a Dense that gives a cross-encoder's scores."""
    first, *others = require_first(folder, modules, "Pooling")
    pooling = _settings_of(folder, first)
    modes = _read_modes(pooling)
    pools_prompt = pooling.get("include_prompt", bool) is not False
    pooling.refuse_others("word_embedding_dimension", "embedding_dimension")

    steps: list[DenseStep | NormStep] = []
    is_normalised = False
    for previous, module in zip(modules, others, strict=False):
        is_score = gives_scores and module.kind == "Dense" and module is modules[-1]
        if module.kind not in (("Normalize",) if is_normalised else ("Dense", "LayerNorm", "Normalize")):
            raise misplaced(folder, module, f"after {previous.kind}")
        settings = _settings_of(folder, module)
        settings.require("module_input_name", _VECTOR)
        settings.require("module_output_name", "scores" if is_score else _VECTOR)
        if module.layer is None:
            is_normalised = True
        else:
            steps.append(_read_dense(module.layer, settings) if module.kind == "Dense" else NormStep(module.layer))
        # The shapes of the tensors show these.
        settings.refuse_others("in_features", "dimension")

    recipe = PoolingRecipe(task="embed", modes=modes, steps=tuple(steps), pools_prompt=pools_prompt)
    if not gives_scores:
        return replace(recipe, activation="normalise" if is_normalised else "none")
    if is_normalised or not (steps and isinstance(steps[-1], DenseStep)):
        raise CheckpointError(f"{folder / MODULES} is a cross-encoder's, but does not end with a Dense for the scores")
    return replace(recipe, task="classify", labels=numbered_labels(steps[-1].outputs))


def read_answering_head(folder: Path, modules: Sequence[Module]) -> PoolingRecipe:
    """LogitScore alone."""
    module, *others = require_first(folder, modules, "LogitScore")
    if others:
        raise misplaced(folder, others[0], "after LogitScore")
    settings = _settings_of(folder, module)
    yes, no = settings.number("true_token_id", least=0), settings.number("false_token_id", least=0)
    if yes is None:
        raise settings.unusable("true_token_id")
    if no is None:
        raise settings.unsupported("false_token_id")
    settings.require("module_input_name", "causal_logits")
    settings.refuse_others()
    return answering_recipe(yes, no)


def require_first(folder: Path, modules: Sequence[Module], kind: str) -> Sequence[Module]:
    if not modules:
        raise CheckpointError(f"{folder / MODULES} has no {kind}, so it does not give one vector for a text")
    if modules[0].kind != kind:
        raise misplaced(folder, modules[0], f"in place of {kind}")
    return modules


def misplaced(folder: Path, module: Module, where: str) -> CheckpointError:
    return CheckpointError(f"{folder / MODULES} has {module.type_name:.199} {where}, which is not supported")


def _settings_of(folder: Path, module: Module) -> Settings:
    if module.folder:
        return Settings.read(folder / module.settings_file, is_required=module.needs_settings)
    if module.needs_settings:
        raise CheckpointError(f"{folder / MODULES} gives its {module.kind} no folder")
    return Settings({}, folder / MODULES)


def _read_modes(settings: Settings) -> tuple[PoolingMode, ...]:
    flagged = tuple(mode for _, flag, mode in _MODES if settings.get(flag, bool))
    given = settings.raw("pooling_mode")
    if given is None:
        return flagged or ("mean",)
    by_name = {name: mode for name, _, mode in _MODES}
    names = given if isinstance(given, list) else [given]
    if not (names and all(isinstance(name, str) and name in by_name for name in names)):
        raise settings.unsupported("pooling_mode")
    return tuple(by_name[name] for name in names)


def _read_dense(layer: str, settings: Settings) -> DenseStep:
    outputs = settings.number("out_features")
    if outputs is None:
        raise settings.unusable("out_features")
    settings.require("use_residual", False)
    activation = settings.torch_module("activation_function", _ACTIVATIONS) or "tanh"
    return DenseStep(layer, outputs, has_bias=settings.get("bias", bool) is not False, activation=activation)
