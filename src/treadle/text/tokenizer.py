"""A tokenizer that answers the everyday calls as one from transformers does."""

import importlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import tokenizers

from treadle.errors import InvalidRequestError
from treadle.text.codec import Codec, LibraryCodec
from treadle.text.control_tokens import Markers
from treadle.text.rerank_template import RERANK
from treadle.text.tokenizer_files import read_folder

TensorType = Literal["np", "pt"] | None
Conversation = Sequence[Mapping[str, Any]]


class Encoding(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def _as_list(ids: Any) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    return [ids] if isinstance(ids, int) else list(ids)


class Tokenizer:
    """A codec with its special tokens and chat templates, under the names that transformers uses."""

    _without_template = "this model has no chat template; give one, or send a plain prompt"

    def __init__(
        self,
        backend: tokenizers.Tokenizer | Codec,
        special_tokens: Mapping[str, str],
        chat_templates: Mapping[str, str],
    ) -> None:
        if isinstance(backend, tokenizers.Tokenizer):
            backend = LibraryCodec(backend, special_tokens.get("unk_token"))
        self.codec: Codec = backend
        self.padding_side = "right"
        self.special_tokens_map = dict(special_tokens)
        self.chat_template: str | None = chat_templates.get("default")
        self.rerank_template: str | None = chat_templates.get(RERANK)
        self._chat_templates = chat_templates
        self.bos_token = special_tokens.get("bos_token")
        self.eos_token = special_tokens.get("eos_token")
        self.pad_token = special_tokens.get("pad_token")
        self.unk_token = special_tokens.get("unk_token")
        token_ids = {role: self.codec.token_to_id(token) for role, token in special_tokens.items()}
        self.bos_token_id = token_ids.get("bos_token")
        self.eos_token_id = token_ids.get("eos_token")
        self.pad_token_id = token_ids.get("pad_token")
        self.unk_token_id = token_ids.get("unk_token")
        self.all_special_ids = [index for index, token in self.codec.added_tokens.items() if token.special]

    @property
    def backend_tokenizer(self) -> tokenizers.Tokenizer:
        """Made on demand for GGUF and tekken.json, and used from then on, since the caller may change it."""
        if not isinstance(self.codec, LibraryCodec):
            self.codec = LibraryCodec(tokenizers.Tokenizer.from_str(self.codec.to_json()), self.unk_token)
        return self.codec.backend

    @backend_tokenizer.setter
    def backend_tokenizer(self, backend: tokenizers.Tokenizer) -> None:
        self.codec = LibraryCodec(backend, self.unk_token)

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        return cls(*read_folder(folder))

    def __len__(self) -> int:
        return self._size

    @cached_property
    def _size(self) -> int:
        # The library would build the whole vocabulary to count it.
        return max([self.vocab_size, *(index + 1 for index in self.codec.added_tokens)])

    @property
    def vocab_size(self) -> int:
        return self.codec.vocab_size

    def get_vocab(self) -> dict[str, int]:
        return self.codec.get_vocab()

    def __call__(
        self,
        text: str | Sequence[str],
        add_special_tokens: bool = True,
        return_tensors: TensorType = None,
        *,
        padding: bool | Literal["longest", "max_length"] = False,
        truncation: bool = False,
        max_length: int | None = None,
    ) -> Encoding:
        texts = [text] if isinstance(text, str) else text
        rows = [self._encode(each, add_special_tokens, max_length if truncation else None) for each in texts]
        columns = {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}
        if padding:
            if self.pad_token_id is None:
                raise ValueError("padding needs a pad token, and this tokenizer has none")
            width = max_length if padding == "max_length" and max_length else max(map(len, rows), default=0)
            self._pad(columns["input_ids"], width, self.pad_token_id)
            self._pad(columns["attention_mask"], width, 0)
        if return_tensors is None:
            if isinstance(text, str):
                return Encoding({name: column[0] for name, column in columns.items()})
            return Encoding(columns)
        if return_tensors not in ("np", "pt") or len(set(map(len, rows))) > 1:
            raise ValueError("return_tensors must be 'np' or 'pt', and texts of different lengths need padding=True")
        library = importlib.import_module("numpy" if return_tensors == "np" else "torch")
        return Encoding({name: library.asarray(value, dtype=library.int64) for name, value in columns.items()})

    def encode(self, text: str, add_special_tokens: bool = True, **options: Any) -> Any:
        """Takes the options of calling the tokenizer, and returns only the ids."""
        return self(text, add_special_tokens, **options)["input_ids"]

    def _pad(self, rows: list[list[int]], width: int, filler: int) -> None:
        for row in rows:
            padding = [filler] * (width - len(row))
            if self.padding_side == "left":
                row[:0] = padding
            else:
                row.extend(padding)

    def _encode(self, text: str, add_special_tokens: bool, max_length: int | None) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequestError(f"the text is not valid Unicode at character {error.start}", "prompt") from None
        return self.codec.encode(text, add_special_tokens, max_length)

    @property
    def control_tokens(self) -> Markers:
        """The added tokens that mark structure, such as the end of a turn."""
        return self.codec.control_tokens

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return list(self.convert_ids_to_tokens(self.encode(text, add_special_tokens)))

    def decode(
        self, token_ids: Any, skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        if clean_up_tokenization_spaces:
            raise ValueError("clean_up_tokenization_spaces is not supported")
        return self.codec.decode(_as_list(token_ids), skip_special_tokens)

    def batch_decode(self, sequences: Iterable[Any], skip_special_tokens: bool = False, **options: Any) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens, **options) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        if not isinstance(tokens, str):
            return [self.convert_tokens_to_ids(token) for token in tokens]
        index = self.codec.token_to_id(tokens)
        return self.unk_token_id if index is None else index

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids, int | np.integer):
            return self.codec.id_to_token(int(ids))
        skipped = set(self.all_special_ids if skip_special_tokens else ())
        return [self.codec.id_to_token(index) for index in _as_list(ids) if index not in skipped]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        return_tensors: TensorType = None,
        return_dict: bool = True,
        **variables: Any,
    ) -> Any:
        """Returns the text or, tokenised, an `Encoding` (only its ids with `return_dict=False`)."""
        from treadle.text.chat_template import render_chat

        source = self.get_chat_template(chat_template, tools)
        variables = {"documents": None, **self.special_tokens_map, **variables}
        variables.update(tools=tools, add_generation_prompt=add_generation_prompt)

        def render(messages: Any) -> str:
            return render_chat(source, messages, continue_final_message, variables)

        text = [render(each) for each in conversation] if is_batch(conversation) else render(conversation)
        if not tokenize:
            return text
        # The template has written BOS already.
        encoding = self(text, add_special_tokens=False, return_tensors=return_tensors)
        return encoding if return_dict else encoding["input_ids"]

    def get_chat_template(
        self, chat_template: str | None = None, tools: Sequence[Mapping[str, Any]] | None = None
    ) -> str:
        if chat_template is not None:
            return self._chat_templates.get(chat_template, chat_template)
        template = self._chat_templates.get("tool_use", self.chat_template) if tools else self.chat_template
        if template is None:
            raise InvalidRequestError(self._without_template, "messages")
        return template


def is_batch(conversation: Any) -> bool:
    """Whether this is a list of conversations, and not one list of messages."""
    return isinstance(conversation, list | tuple) and bool(conversation) and isinstance(conversation[0], list | tuple)
