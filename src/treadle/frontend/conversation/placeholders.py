"""Gets the tags of images through a template, so that each stands where the model expects its placeholder."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle.errors import InvalidRequestError
from treadle.frontend.conversation.fit import Fit, RunTemplate
from treadle.frontend.conversation.messages import Message
from treadle.frontend.conversation.pictures import ANY_TAG, TAG
from treadle.frontend.conversation.plain_text import PlainText
from treadle.frontend.conversation.probe import ANY_TEXT, history
from treadle.text.chat_template import Parts
from treadle.text.control_tokens import Markers

if TYPE_CHECKING:
    from treadle.images.processor import ImageProcessor

# For each role, a history whose first message in that role is given an image.
_OUTLINES = {
    "system": "system user answer user",
    "user": "user answer user",
    "assistant": "user answer user",
    "tool": "user call result",
}
_AFTER_IMAGE = "AFTERX"
# A message's parts are joined by line breaks, and templates put none beside an image.
_TAG_ON_OWN_LINE = re.compile(f"\n?({ANY_TAG.pattern})\n?")


class Placeholders:
    """How one template takes one family's images. It never changes, so any thread may use it.

    In a role where the template writes the placeholder for an image part, it gets parts, as transformers would give
    them. In any other role it gets a text, with the images' places already in that.
    """

    def __init__(self, family: "type[ImageProcessor]", fit: Fit, run_probe: RunTemplate) -> None:
        self._placeholder = family.placeholder
        self._image_text = family.placeholder.join(family.frame)
        # These are only text wherever someone has typed them.
        self._tokens = Markers(filter(None, (family.placeholder, family.image_token, *family.frame)))
        self._plain_text = PlainText(self._tokens, self._tokens)
        self._roles_with_parts = {role for role in _OUTLINES if self._takes_parts(role, fit, run_probe)}

    def message(self, message: Message) -> Message:
        message = self._plain_text.message(message)
        return message | {"content": _TAG_ON_OWN_LINE.sub(r"\1", message["content"])}

    def data(self, value: Any) -> Any:
        return self._plain_text.data(value)

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        return self._plain_text.variables(variables)

    def run(self, run_template: RunTemplate, messages: list[Message]) -> str:
        """The result has the tags, and no placeholder."""
        roles = self._roles_with_parts
        tags = [tag[0] for each in messages if each["role"] in roles for tag in ANY_TAG.finditer(each["content"])]
        prompt = run_template([_with_parts(each) if each["role"] in roles else each for each in messages])
        first_text, *later_texts = prompt.split(self._image_text)
        if len(later_texts) == len(tags):
            prompt = first_text + "".join(tag + text for tag, text in zip(tags, later_texts, strict=True))
        else:
            # The template has left a message out, or writes a placeholder of its own. Only tags can show which.
            prompt = run_template(messages)
        return prompt.replace(self._placeholder, self._tokens.mark(self._placeholder))

    def _takes_parts(self, role: str, fit: Fit, run_probe: RunTemplate) -> bool:
        """Whether the prompt then has the placeholder once, and all the texts in their order."""
        messages = history(_OUTLINES[role])
        texts = ANY_TEXT.findall(str(messages))
        next(each for each in messages if each["role"] == role)["content"] += TAG.format(0) + _AFTER_IMAGE

        def run(adapted: list[Message]) -> str:
            return run_probe([_with_parts(each) if each["role"] == role else each for each in adapted])

        try:
            prompt = fit.render(messages, run)
        except InvalidRequestError:
            return False
        has_texts = ANY_TEXT.findall(prompt) == texts and _AFTER_IMAGE in prompt
        return has_texts and prompt.count(self._image_text) == 1


def _with_parts(message: Message) -> Message:
    # The pattern's group puts each tag's number between two texts.
    first_text, *later_texts = ANY_TAG.split(message["content"])[::2]
    if not later_texts:
        return message
    parts = [{"type": "text", "text": first_text}]
    for text in later_texts:
        parts += [{"type": "image"}, {"type": "text", "text": text}]
    return message | {"content": Parts(part for part in parts if part.get("text") != "")}
