"""Joins a query and a document in a chat template, which is how a decoder is asked for a score."""

from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from treadle.errors import InvalidRequestError
from treadle.frontend.chat import ChatRenderer
from treadle.frontend.pooling import qwen_reranker
from treadle.frontend.pooling.texts import Encoded, Pair, lowered, most_characters, start_of
from treadle.pooling_recipe import PoolingRecipe
from treadle.text.control_tokens import MARK
from treadle.text.processor import Processor

_MAX_REMEMBERED = 32
_ROLES = ("query", "document")
# A template that writes out this role's name is one for chats, which writes whatever role it is given.
_UNKNOWN_ROLE = "bystander"
_ADVICE = "give a chat_template that writes the messages whose roles are 'query' and 'document'"


class _Form(NamedTuple):
    """All of a prompt but its two texts."""

    template: str
    system: str = ""
    # The template's variable of this name, as vLLM passes it.
    instruction: str = ""


class PairTemplates:
    """Chooses the template for a pair, and tokenises what that writes. Any thread may call it."""

    def __init__(self, recipe: PoolingRecipe, processor: Processor, chat: ChatRenderer, is_decoder: bool) -> None:
        self._recipe = recipe
        self._processor = processor
        self._tokenizer = processor.get_tokenizer()
        self._chat = chat
        self._is_decoder = is_decoder
        self._form_for = lru_cache(_MAX_REMEMBERED)(self._find_form)
        self._closing_of = lru_cache(_MAX_REMEMBERED)(self._find_closing)

    def encode(self, pair: Pair, prompt: str, limit: int) -> Encoded | None:
        """None if no template joins the two. An instruction takes the place of the model's own `prompt`.

        As in sentence-transformers, a long pair loses what comes just before the template's closing tokens.
        """
        if self._is_decoder and qwen_reranker.fits(self._tokenizer):
            pair = qwen_reranker.with_one_frame(pair)
        size = most_characters(limit)
        form = self._form_for(pair.chat_template, prompt, (pair.instruction or "")[:size])
        if form is None:
            return None
        query, document = pair.query[:size], pair.document[:size]
        text = self._render(form, self._as_text(query, form.template), self._as_text(document, form.template))
        token_ids, full_length = start_of(text, limit, self._chat.tokenise_marked)
        if num_unread := len(pair.query) + len(pair.document) - len(query) - len(document):
            full_length = max(limit + 1, full_length * (len(text) + num_unread) // max(1, len(text)))
        if full_length > limit:
            closing = self._closing_of(form)
            token_ids = [*token_ids[: max(0, limit - len(closing))], *closing]
        return Encoded(token_ids, len(token_ids), full_length)

    def _find_form(self, given: str | None, prompt: str, instruction: str) -> _Form | None:
        template = self._own_template() if given is None else self._tokenizer.get_chat_template(given)
        if template is not None and not self._writes_both(template):
            raise InvalidRequestError(f"the chat template leaves out the pair; {_ADVICE}", "chat_template")
        if not instruction:
            return None if template is None else _Form(template, system=prompt)
        if template is not None:
            instruction = self._as_text(instruction, template)
            if self._differ(_Form(template, instruction="c"), _Form(template, instruction="d")):
                return _Form(template, instruction=instruction)
            if self._differ(_Form(template, system="c"), _Form(template, system="d")):
                return _Form(template, system=instruction)
        raise InvalidRequestError("the model's format for a pair has no place for an instruction", "instruction")

    def _own_template(self) -> str | None:
        is_declared = self._recipe.uses_chat_template
        if is_declared is False or not (is_declared or self._is_decoder):
            return None
        template = (None if is_declared else self._tokenizer.rerank_template) or self._tokenizer.chat_template
        # A model that scores by its own "yes" has to be asked a question, which a template for chats does not do.
        answers = self._recipe.labels == ("yes",)
        if template is None and not (answers or is_declared):
            return None
        if template and self._writes_both(template) and (is_declared or not answers or self._knows_roles(template)):
            return template
        if answers and qwen_reranker.fits(self._tokenizer):
            return qwen_reranker.TEMPLATE
        raise InvalidRequestError(f"the model has no chat template for scoring a pair; {_ADVICE}", "chat_template")

    def _writes_both(self, template: str) -> bool:
        form = _Form(template)
        return len({self._render(form, *texts) for texts in (("a", "b"), ("c", "b"), ("a", "d"))}) == 3

    def _knows_roles(self, template: str) -> bool:
        try:
            return _UNKNOWN_ROLE not in self._render(_Form(template), "a", "b", ("query", _UNKNOWN_ROLE))
        except InvalidRequestError:
            return True

    def _differ(self, first: _Form, second: _Form) -> bool:
        return self._render(first, "a", "b") != self._render(second, "a", "b")

    def _find_closing(self, form: _Form) -> list[int]:
        """The last tokens that are the same whatever the two texts are."""
        first, second = (self._chat.tokenise_marked(self._render(form, text, text)) for text in ("1", "2 3"))
        alike = takewhile(lambda ids: ids[0] == ids[1], zip(reversed(first), reversed(second), strict=False))
        return [token_id for token_id, _ in alike][::-1]

    def _as_text(self, text: str, template: str) -> str:
        return self._chat.as_plain_text(lowered(text) if self._recipe.lowers_case else text, template)

    def _render(self, form: _Form, query: str, document: str, roles: tuple[str, str] = _ROLES) -> str:
        messages = [{"role": "system", "content": form.system}] if form.system else []
        messages += [{"role": role, "content": text} for role, text in zip(roles, (query, document), strict=True)]
        options = {"chat_template": form.template, **({"instruction": form.instruction} if form.instruction else {})}
        try:
            return str(
                self._processor.apply_chat_template(messages, self._recipe.adds_generation_prompt, False, **options)
            )
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{error}; {_ADVICE}".replace(MARK, ""), "chat_template") from None
