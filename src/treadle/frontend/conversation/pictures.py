"""Takes the images out of a conversation and reads them. Each leaves a tag in its message's text, or else a note."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from treadle.config.images import TEXT_ONLY
from treadle.errors import InvalidRequestError, TooManyImagesError
from treadle.frontend.images import ImageFrontEnd
from treadle.images.picture import Picture, UnreadableImageError
from treadle.text.control_tokens import MARK
from treadle.text.image_parts import ImagePart, as_url, image_in

# Stands for an image while the conversation is adapted, with its number. Nobody can type it.
TAG = MARK + "picture{}:"
ANY_TAG = re.compile(TAG.format(r"(\d+)"))
_RESULT_ROLES = ("tool", "function")

# What has come of each URL. A caller that renders more than once keeps this, so that nothing is fetched twice.
KnownPictures = dict[str, Picture | UnreadableImageError]
# Gives the text for an image, and is told whether a tool returned it.
_StandIn = Callable[[ImagePart, bool], str]


class _Found(NamedTuple):
    part: ImagePart
    is_result: bool


class TaggedConversation(NamedTuple):
    conversation: Any
    # By the numbers in their tags.
    pictures: list[Picture]
    # Why images in tools' results have become notes, though the model can see.
    omissions: list[str]


def has_images(conversation: Any) -> bool:
    return bool(_images_of(conversation))


def take_out_images(conversation: Any, images: ImageFrontEnd | None, known: KnownPictures) -> TaggedConversation:
    """A client cannot choose what a tool returns, so only the other messages' images are ever refused."""
    found = _images_of(conversation)
    if not found:
        return TaggedConversation(conversation, [], [])
    chosen = [part for part, is_result in found if not is_result]
    try:
        why_blind = images.sight.why_blind() if images else TEXT_ONLY
    except InvalidRequestError as error:
        # The encoder's files cannot be fetched, or are of a kind that cannot be read.
        if chosen:
            raise
        return TaggedConversation(conversation, [], [str(error)])
    if why_blind or not images:
        if chosen:
            raise InvalidRequestError(
                f"messages has a part of the type {chosen[0].kind!r}, but {why_blind}", "messages"
            )
        # Reading the messages makes notes of whatever in a result is not text.
        return TaggedConversation(conversation, [], [])
    if len(chosen) > images.max_images:
        raise TooManyImagesError(
            f"messages has {len(chosen)} images, and limit_mm_per_prompt allows {images.max_images}", "messages"
        )

    outcomes = iter(_read(found, images, known))
    pictures: list[Picture] = []
    omissions: list[str] = []

    def stand_in(part: ImagePart, is_result: bool) -> str:
        outcome = next(outcomes)
        if isinstance(outcome, Picture):
            pictures.append(replace(outcome, is_low_detail=True) if part.is_low_detail else outcome)
            return TAG.format(len(pictures) - 1)
        omissions.append(str(outcome))
        return f"[The tool returned an image, which cannot be shown here: {outcome}]"

    return TaggedConversation([_with_stand_ins(message, stand_in) for message in conversation], pictures, omissions)


def _read(found: list[_Found], images: ImageFrontEnd, known: KnownPictures) -> list[Picture | UnreadableImageError]:
    """The oldest results make room for the rest."""
    results = [index for index, each in enumerate(found) if each.is_result]
    no_room = UnreadableImageError(f"limit_mm_per_prompt allows only {images.max_images}, and newer ones came")
    outcomes: dict[int, Picture | UnreadableImageError]
    outcomes = dict.fromkeys(results[: max(0, len(found) - images.max_images)], no_room)
    to_read = {}
    for index, (part, is_result) in enumerate(found):
        if part.source is None:
            raise InvalidRequestError(
                f"messages has a part of the type {part.kind!r} without a URL or data; files' ids are not supported",
                "messages",
            )
        earlier = known.get(part.source) if isinstance(part.source, str) else None
        if is_result and isinstance(earlier, UnreadableImageError):
            outcomes.setdefault(index, earlier)
        if index not in outcomes:
            to_read[index] = earlier if isinstance(earlier, Picture) else part.source

    may_fail = {place for place, index in enumerate(to_read) if found[index].is_result}
    for index, outcome in zip(to_read, images.read_leniently([*to_read.values()], may_fail, "messages"), strict=True):
        outcomes[index] = outcome
        if isinstance(source := to_read[index], str):
            known[source] = outcome
    return [outcomes[index] for index in range(len(found))]


def _images_of(conversation: Any) -> list[_Found]:
    found = []

    def note(part: ImagePart, is_result: bool) -> str:
        found.append(_Found(part, is_result))
        return ""

    for message in conversation if isinstance(conversation, list | tuple) else ():
        _with_stand_ins(message, note)
    return found


def _with_stand_ins(message: Any, stand_in: _StandIn) -> Any:
    """Whatever is malformed is left for those who read the messages to refuse."""
    if not isinstance(message, Mapping):
        return message
    is_result = message.get("role") in _RESULT_ROLES
    content = message.get("content")
    parts = content if isinstance(content, list | tuple) else [content]
    # Ollama has them beside the text. An assistant's are those that another provider's model drew.
    attached = message.get("images")
    if attached and isinstance(attached, list | tuple) and message.get("role") != "assistant":
        texts = [_text_part(part) if isinstance(part, str) else part for part in parts if part is not None]
        parts = [*({"type": "image", "image": as_url(each)} for each in attached), *texts]
        message = {name: value for name, value in message.items() if name != "images"}
    changed = _parts_with_stand_ins(parts, is_result, stand_in)
    return message if changed is None else {**message, "content": changed}


def _parts_with_stand_ins(parts: Any, is_result: bool, stand_in: _StandIn) -> list[Any] | None:
    """None if there is no image among them."""

    def change(part: Any) -> list[Any] | None:
        if image := image_in(part, is_result):
            return [_text_part(stand_in(image, is_result))]
        match part:
            # One of Anthropic's documents, which is made of blocks.
            case {"source": {"type": "content", "content": list(blocks)}}:
                headings = [_text_part(str(part[name])) for name in ("title", "context") if part.get(name)]
                changed = _parts_with_stand_ins(blocks, is_result, stand_in)
                return changed and headings + changed
        return None

    changes = list(map(change, parts))
    if not any(changes):
        return None
    return [each for part, changed in zip(parts, changes, strict=True) for each in changed or [part]]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
