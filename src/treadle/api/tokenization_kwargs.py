"""`tokenization_kwargs`, through which vLLM's `LLM` is asked to truncate prompts."""

from collections.abc import Mapping
from typing import Any, TypeVar

from treadle.errors import InvalidRequestError
from treadle.pooling_params import PoolingParams
from treadle.sampling_params import SamplingParams

_TRUNCATE = "truncate_prompt_tokens"

Params = TypeVar("Params", SamplingParams, PoolingParams)


def with_tokenization_kwargs(params: Params, given: Mapping[str, Any] | None) -> Params:
    """Here truncation is one of the parameters. What is of neither kind passes, for the front end to refuse."""
    if not isinstance(given, Mapping | None):
        raise InvalidRequestError("tokenization_kwargs must be a dictionary", "tokenization_kwargs")
    options = {name: value for name, value in (given or {}).items() if value is not None}
    # Generation always keeps a prompt's end, and pooling a text's start.
    side = "right" if isinstance(params, PoolingParams) else "left"
    # transformers' own words for the same.
    if side == "right" and options.get("truncation") is True:
        del options["truncation"]
        options.setdefault(_TRUNCATE, options.pop("max_length", -1))
    for name, value in options.items():
        if name != _TRUNCATE and (name, value) != ("truncation_side", side):
            raise InvalidRequestError(f"tokenization_kwargs does not support {name}={value!r}", "tokenization_kwargs")
    if _TRUNCATE in options and isinstance(params, SamplingParams | PoolingParams):
        return params.replace(truncate_prompt_tokens=options[_TRUNCATE])
    return params
