"""Replicas of the server behind Ray Serve: `serve run treadle.ray_serve:build model=NAME num_replicas=2`"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, get_args

from fastapi import FastAPI
from pydantic import TypeAdapter, ValidationError
from ray import serve

from treadle.config import EngineArgs
from treadle.errors import ConfigError, EngineStateError
from treadle.executor.ranks import check_device_for_ray
from treadle.server.app import create_app
from treadle.server.catalog.sole import open_sole_model
from treadle.server.lora.modules import environment_allows_updating, parse_lora_modules
from treadle.server.settings import ServerSettings

__all__ = ["build"]

_OWN_ARGUMENTS: dict[str, Any] = {
    "num_replicas": int,
    "served_model_name": str,
    "api_key": str,
    "chat_template": str,
    "tool_call_parser": str,
    "ignore_unsupported_tools": bool,
    "strict_requests": bool,
    "allow_any_model_name": bool,
    "cap_max_tokens": bool,
    "max_reply_bytes": int,
    "lora_modules": str,
    "allow_runtime_lora_updating": bool,
}


class _Replica:
    """One engine and its routes, as Ray Serve runs them."""

    def __init__(self, args: EngineArgs, settings: ServerSettings) -> None:
        # It stays open until the replica's process ends.
        self._opened = ExitStack()
        self._catalog = self._opened.enter_context(open_sole_model(args, settings))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._catalog)

    def check_health(self) -> None:
        """Serve replaces a replica for which this raises."""
        if not self._catalog.models[0].is_loaded:
            raise EngineStateError("the engine has failed")


def _typed(name: str, value: Any) -> Any:
    """`serve run` gives every value as text."""
    kind: Any = ({each.name: each.type for each in fields(EngineArgs)} | _OWN_ARGUMENTS).get(name, str)
    if not isinstance(value, str) or str in (kind, *get_args(kind)) or value in get_args(kind):
        return value
    try:
        return TypeAdapter(kind).validate_json(value.lower() if kind is bool else value)
    except ValidationError:
        raise ConfigError(f"{name}={value!r} is not supported") from None


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """Takes the fields of `EngineArgs`, and those of `_OWN_ARGUMENTS`. See docs/scaling.md."""
    values = {name: _typed(name, value) for name, value in arguments.items()}
    if "model" not in values:
        raise ConfigError("the argument model is missing")
    own = {name: values.pop(name) for name in _OWN_ARGUMENTS if name in values}
    args = EngineArgs(**values)
    check_device_for_ray(args.device)
    num_replicas = own.pop("num_replicas", None)
    own["lora_modules"] = parse_lora_modules(own.get("lora_modules"))
    if environment_allows_updating(args, own["lora_modules"]):
        own["allow_runtime_lora_updating"] = True
    settings = ServerSettings([own.pop("served_model_name", None) or args.model], **own)
    if settings.allow_runtime_lora_updating and num_replicas not in (None, 1):
        raise ConfigError(
            "allow_runtime_lora_updating (or VLLM_ALLOW_RUNTIME_LORA_UPDATING) needs num_replicas=1, since a request"
            " to load an adapter reaches only one replica; name the adapters in lora_modules"
        )
    # With a Ray executor the ranks are actors that reserve their own.
    holds_gpus = args.device != "cpu" and args.distributed_executor_backend != "ray"
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="treadle",
        num_replicas=1 if num_replicas is None else num_replicas,
        # Serve's default would starve the batch.
        max_ongoing_requests=settings.max_pending_requests,
        # An engine takes all the cores of its host unless it is told otherwise.
        max_replicas_per_node=100 if args.num_threads or holds_gpus else 1,
        ray_actor_options={"num_cpus": args.num_threads or 1, "num_gpus": args.dist_config().num_ranks * holds_gpus},
    )
    application: serve.Application = deployment.bind(settings.engine_args(args), settings)
    return application
