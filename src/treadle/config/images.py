"""The limits on a prompt's images, and where they may come from."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle.config.checks import require_positive
from treadle.errors import ConfigError

# Why a model that was never made to see refuses an image.
TEXT_ONLY = "this model takes only text"

_DEFAULT_MAX_IMAGES = 100
_DOMAIN = re.compile(r"(?:(?P<name>[\w.-]+)|\[(?P<address>[0-9a-f:.]+)\])(?::(?P<port>[0-9]{1,5}))?")


class Domain(NamedTuple):
    # In lower case, and without a final dot.
    host: str
    # None allows any.
    port: int | None


@dataclass(frozen=True)
class ImageConfig:
    max_image_bytes: int
    max_image_pixels: int
    max_total_image_bytes: int
    max_total_image_pixels: int
    max_image_fetch_seconds: float
    domains: tuple[Domain, ...]
    folder: Path | None

    def __post_init__(self) -> None:
        require_positive(self, "max_image_bytes", "max_image_pixels", "max_total_image_bytes", "max_total_image_pixels")


def image_limit(limit_mm_per_prompt: Any) -> int:
    """vLLM has taken three forms: "image=4", {"image": 4} and {"image": {"count": 4}}. Other media are passed over."""
    limits = limit_mm_per_prompt or {}
    if isinstance(limits, str):
        try:
            limits = json.loads(limits)
        except ValueError:
            limits = dict(re.findall(r"(\w+)\s*=\s*([^,]*)", limits.lower())) or limits
    limit = limits.get("image") if isinstance(limits, Mapping) else limits
    if isinstance(limit, Mapping):
        limit = limit.get("count")
    if limit is None:
        return _DEFAULT_MAX_IMAGES
    # vLLM takes whatever stands for a whole number, such as "4" or 4.0.
    with suppress(TypeError, ValueError, OverflowError):
        if (count := float(limit)) >= 0 and count.is_integer():
            return int(count)
    raise ConfigError(f'limit_mm_per_prompt must be like {{"image": 4}}, not {limit_mm_per_prompt!r:.60}')


def parse_domains(given: Any) -> tuple[Domain, ...]:
    entries = given if isinstance(given, list | tuple | set | frozenset) else [] if given is None else [given]
    if not all(isinstance(entry, str) for entry in entries):
        raise ConfigError(f"allowed_media_domains must be a list of host names, not {given!r:.60}")
    return tuple(map(_parse_domain, " ".join(entries).replace(",", " ").lower().split()))


def _parse_domain(entry: str) -> Domain:
    # An IPv6 address needs no brackets if it has no port.
    match = _DOMAIN.fullmatch(entry) or _DOMAIN.fullmatch(f"[{entry}]")
    if match is None:
        raise ConfigError(f"allowed_media_domains takes hosts such as example.com or example.com:8080, not {entry!r}")
    return Domain((match["name"] or match["address"]).removesuffix("."), int(match["port"]) if match["port"] else None)


def parse_folder(given: Any) -> Path | None:
    """vLLM's default is an empty string."""
    if given in (None, ""):
        return None
    if not isinstance(given, str | os.PathLike) or not os.path.isdir(os.path.expanduser(given)):  # noqa: PTH111, PTH112
        raise ConfigError(f"allowed_local_media_path must be a folder that exists, not {given!r}")
    return Path(given).expanduser().absolute()
