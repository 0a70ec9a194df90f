"""The limits on a prompt's images."""

import json
import re
from typing import Any

from treadle.errors import ConfigError

_DEFAULT_MAX_IMAGES = 100


def image_limit(limit_mm_per_prompt: Any) -> int:
    """vLLM has taken three forms: "image=4", {"image": 4} and {"image": {"count": 4}}. Other media are passed over."""
    limits = limit_mm_per_prompt or {}
    if isinstance(limits, str):
        try:
            limits = json.loads(limits)
        except ValueError:
            limits = {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d{1,9})", limits)} or limits
    limit = limits.get("image") if isinstance(limits, dict) else limits
    if isinstance(limit, dict):
        limit = limit.get("count")
    if limit is None:
        return _DEFAULT_MAX_IMAGES
    if type(limit) is not int or limit < 0:
        raise ConfigError(f'limit_mm_per_prompt must be like {{"image": 4}}, not {limit_mm_per_prompt!r:.60}')
    return limit
