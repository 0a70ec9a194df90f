"""Renders a conversation and its tools as a prompt, for the server, the command line and `LLM.chat` alike."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.errors import InvalidRequestError
from treadle.frontend.conversation.pictures import ANY_TAG, KnownPictures, take_out_images
from treadle.frontend.images import ImageFrontEnd
from treadle.images.picture import Picture
from treadle.images.spans import PromptImages
from treadle.text.answers.calls import HERMES
from treadle.text.answers.dialects import turn_after
from treadle.text.answers.tools import ToolUse
from treadle.text.answers.turn import Turn
from treadle.text.control_tokens import MARK
from treadle.text.processor import Processor
from treadle.text.tokenizer import Conversation

if TYPE_CHECKING:
    from treadle.frontend.conversation.plain_text import PlainText
    from treadle.frontend.conversation.template import ProbedTemplate

Tools = Sequence[Mapping[str, Any]]

# A template is probed once with tools and once without.
_MAX_PROBED = 32
# Arguments of `apply_chat_template` that a template's variables must not replace.
_RESERVED_VARIABLES = frozenset({"conversation", "tokenize", "return_tensors", "return_dict", "self", "chat_template"})


class ChatImages(NamedTuple):
    """The images of a conversation, whose text has a placeholder for each."""

    pictures: list[Picture]
    placeholder: str
    # The request's `mm_processor_kwargs`.
    overrides: Mapping[str, Any] | None


class RenderedChat(NamedTuple):
    """A conversation as text. Its template has written any special tokens, such as BOS, into that."""

    text: str
    # The shape of the answer that follows it: how reasoning and tool calls are marked.
    turn: Turn
    # The text with `MARK` inside each control token that is only text. None if there is no such token.
    marked_text: str | None = None
    images: ChatImages | None = None
    # Why images in tools' results have become notes, though the model can see.
    omissions: Sequence[str] = ()

    @property
    def text_to_tokenise(self) -> str:
        return self.text if self.marked_text is None else self.marked_text


class TemplateIgnoresToolsError(InvalidRequestError):
    """The prompt is the same with the tools as without them, so the model would never learn of them."""


class ChatRenderer:
    """Adapts messages and tools to what chat templates expect, and runs the template."""

    def __init__(
        self,
        processor: Processor,
        reasoning_parser: str | None,
        trust_special_tokens: bool,
        images: ImageFrontEnd | None = None,
    ) -> None:
        self._processor = processor
        self._images = images
        self._reasoning_parser = reasoning_parser
        # A cache of a method would be a cycle, and would keep a dropped engine's weights until the next collection.
        self._plain_text_for = lru_cache(_MAX_PROBED)(partial(_make_plain_text, processor, trust_special_tokens))
        self._probed = lru_cache(_MAX_PROBED)(partial(_probe, processor, trust_special_tokens))

    def prepare(self, chat_template: str | None = None) -> None:
        """Probes the template now, which the first chat would otherwise wait for. The model need not have one."""
        tokenizer = self._processor.get_tokenizer()
        if chat_template is None and tokenizer.chat_template is None:
            return
        for tools in (None, [{"type": "function"}]):
            self._probed(tokenizer.get_chat_template(chat_template, tools), bool(tools), chat_template)

    def render(
        self,
        messages: Conversation,
        *,
        tools: Tools | None = None,
        tool_use: ToolUse | None = None,
        tool_call_parser: str | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        known_pictures: KnownPictures | None = None,
    ) -> RenderedChat:
        """`tool_use` is for a caller that reads calls out of the answer. Without it, the answer is left as text.

        Images are read here, which may take as long as fetching them does.
        """
        _check_variables(chat_template_kwargs)
        template = self._processor.get_tokenizer().get_chat_template(chat_template, tools)
        variables = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            **(chat_template_kwargs or {}),
        }

        def turn_for(prompt: str) -> Turn:
            return turn_after(prompt, template, self._reasoning_parser, tool_call_parser, tool_use or ToolUse())

        # If a call is required or forbidden, a grammar sees to that, whatever the prompt says.
        model_chooses = tool_use is None or tool_use.choice == "auto"
        probed = self._probed(template, bool(tools), chat_template)
        try:
            known = {} if known_pictures is None else known_pictures
            messages, pictures, omissions = take_out_images(messages, self._images, known)
            sees_with = self._images.sight.processor(mm_processor_kwargs) if pictures and self._images else None
            marked_text = probed.render(
                messages, tools, variables, turn_for("").calls or HERMES, model_chooses, sees_with
            )
        except RecursionError:
            raise InvalidRequestError("the messages or the tools are nested too deeply", "messages") from None
        if marked_text is None:
            raise TemplateIgnoresToolsError(
                "the chat template ignores tools; give one that does not, or leave them out", "tools"
            )
        images = None
        if sees_with:
            images = ChatImages(_in_order_of_tags(pictures, marked_text), sees_with.placeholder, mm_processor_kwargs)
            marked_text = ANY_TAG.sub(sees_with.placeholder.join(sees_with.frame), marked_text)
        text = marked_text.replace(MARK, "")
        # A placeholder that was typed must keep its mark, even if the vocabulary has no token for it.
        needs_marks = text != marked_text if images else self._hides_tokens(marked_text, text)
        return RenderedChat(text, turn_for(marked_text), marked_text if needs_marks else None, images, omissions)

    def tokenise(self, chat: RenderedChat) -> list[int]:
        return self.tokenise_end(chat, chat.text_to_tokenise)[0]

    def tokenise_end(self, chat: RenderedChat, end: str) -> tuple[list[int], PromptImages | None]:
        """`end` is all of `text_to_tokenise`, or its end. The images before that are left out."""
        encode = self._encode if chat.marked_text is None else self.tokenise_marked
        if not (self._images and chat.images and (count := end.count(chat.images.placeholder))):
            return encode(end), None
        return self._images.tokenise(end, chat.images.pictures[-count:], chat.images.overrides, encode, encode)

    def as_plain_text(self, text: str, template: str) -> str:
        """Marks the control tokens in a user's text, for a caller that runs this template itself."""
        return str(self._plain_text_for(template).data(text))

    def tokenise_marked(self, marked_text: str) -> list[int]:
        if self._processor_reads_marks:
            return self._encode(marked_text)
        # Cut in two, a control token is text to any tokenizer.
        return [token_id for piece in marked_text.split(MARK) for token_id in self._encode(piece)]

    def _encode(self, text: str) -> list[int]:
        return list(self._processor(text, add_special_tokens=False)["input_ids"])

    @cached_property
    def _processor_reads_marks(self) -> bool:
        """A registered processor does if it hands its text on to the engine's tokenizer."""
        return self._encode(f"a{MARK}b") == self._encode("ab")

    def _hides_tokens(self, marked_text: str, text: str) -> bool:
        if len(marked_text) == len(text):
            return False
        control_tokens = self._processor.get_tokenizer().control_tokens.pattern
        return control_tokens.findall(marked_text) != control_tokens.findall(text)


def _make_plain_text(processor: Processor, trust_special_tokens: bool, template: str) -> "PlainText":
    from treadle.frontend.conversation.plain_text import NO_MARKERS, PlainText, markers_of

    control_tokens = processor.get_tokenizer().control_tokens
    return PlainText(NO_MARKERS if trust_special_tokens else markers_of(template, control_tokens), NO_MARKERS)


def _probe(
    processor: Processor, trust_special_tokens: bool, source: str, has_tools: bool, chat_template: str | None
) -> "ProbedTemplate":
    # Importing Jinja takes a while, and a program that never chats has no need of it.
    from treadle.frontend.conversation.template import ProbedTemplate

    return ProbedTemplate(processor, source, chat_template, has_tools, trust_special_tokens)


def _in_order_of_tags(pictures: list[Picture], prompt: str) -> list[Picture]:
    numbers = list(map(int, ANY_TAG.findall(prompt)))
    if len(set(numbers)) < len(pictures):
        raise InvalidRequestError("the chat template leaves out a message that has an image", "messages")
    return [pictures[number] for number in numbers]


def _check_variables(variables: Mapping[str, Any] | None) -> None:
    if not isinstance(variables, Mapping | None):
        raise InvalidRequestError("chat_template_kwargs must be an object", "chat_template_kwargs")
    if reserved := _RESERVED_VARIABLES.intersection(variables or ()):
        raise InvalidRequestError(f"chat_template_kwargs may not set {min(reserved)}", "chat_template_kwargs")
