"""The bodies that the pooling routes accept, under vLLM's names. Ranges are left to PoolingParams."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, field_validator

from treadle.server.fields import Body, Json, Strings, TokenIds, only
from treadle.server.foreign_fields import TEMPLATES, Synonym, renamed

Inputs = str | TokenIds | Strings | Annotated[list[TokenIds], Field(fail_fast=True)]
Documents = Annotated[list[str | Json], Field(fail_fast=True)]


def _instruction(variables: Any) -> Json | None:
    """It is the only variable that a pair's template is given."""
    return variables if isinstance(variables, dict) and variables.keys() <= {"instruction"} else None


# Those of Jina, Voyage, TEI, DashScope, sentence-transformers and earlier releases of vLLM.
_SYNONYMS: dict[str, Synonym] = {
    **dict.fromkeys(("activation", "softmax"), renamed("use_activation")),
    **dict.fromkeys(("normalize", "normalize_embeddings", "normalized"), renamed("use_activation")),
    **dict.fromkeys(("output_dimension", "output_dimensionality", "truncate_dim"), renamed("dimensions")),
    **dict.fromkeys(("task", "task_type"), renamed("input_type")),
    **dict.fromkeys(("embedding_type", "encoding_type"), renamed("encoding_format")),
    "instruct": renamed("instruction"),
    "raw_scores": lambda value: {"use_activation": False} if value else {},
    "top_k": renamed("top_n"),
    "truncation": renamed("truncate"),
}
# What cannot be done, each with the values at which it asks for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **TEMPLATES,
    "add_special_tokens": (True,),
    "chat_template_kwargs": ({},),
    "dimensions": (),
    # llama.cpp's choice of a norm. 2 is the usual one.
    "embd_normalize": (2,),
    "embedding_types": (["float"],),
    "instruction": ("",),
    "late_chunking": (False,),
    "lora_request": (),
    "messages": ([],),
    "output_dtype": ("float", "float32"),
    "padding": (False, "do_not_pad"),
    "precision": ("float32",),
    "relevant_spans": ({"mode": "disabled"},),
    "return_embeddings": (False,),
    "return_multivector": (False,),
    "truncation_direction": ("right", "Right"),
}


class PoolingRequest(Body):
    """The fields of every pooling route."""

    synonyms: ClassVar = _SYNONYMS
    unsupported: ClassVar = _UNSUPPORTED
    ignored = frozenset({"metadata", "request_id", "user"})

    model: str | None = None
    """This names one of `/v1/models`. Without it, the request goes to the first model that can serve it."""
    cache_salt: str | None = None
    """The request shares cached prefixes only with requests of the same salt."""
    priority: int | None = None
    """A request with a lower number is served sooner, under `--scheduling-policy priority`."""
    use_activation: bool | None = None
    """This says whether a vector is normalised, or a score goes through the model's sigmoid or softmax."""
    prompt_name: str | None = None
    """This names one of the model's own prompts, which is put before each text."""
    truncate_prompt_tokens: int | None = None
    """Only this many of a text's first tokens are kept. -1 keeps as many as the model can read."""
    truncate: bool | None = None
    """If true, a text that is too long is cut, and if false it is refused. By default the model's files decide."""
    truncation_side: Annotated[Any, only("right")] = None
    """This is the side at which a text is cut. Only `right` is supported."""

    @field_validator("truncate", mode="before")
    @classmethod
    def _as_switch(cls, value: Any) -> Any:
        """Cohere and NVIDIA name the side that is cut."""
        if not isinstance(value, str):
            return value
        if value.upper() not in ("END", "NONE"):
            raise ValueError("must be true, false, END or NONE")
        return value.upper() == "END"


class TextsRequest(PoolingRequest):
    """Texts that are each read alone."""

    input: Inputs
    """This is a text, or this model's token ids for it, or a list of either."""
    add_special_tokens: bool | None = None
    """If false, token ids are read even if they lack the model's special tokens."""

    @field_validator("input", mode="before")
    @classmethod
    def _without_objects(cls, value: Any) -> Any:
        """Jina's clients may put each text in an object, as they do an image."""
        if not (isinstance(value, list) and value and isinstance(value[0], dict)):
            return value
        if any(isinstance(each, dict) and each.keys() != {"text"} for each in value):
            raise ValueError("may have objects with a text, and with nothing else")
        return [each["text"] if isinstance(each, dict) else each for each in value]


class EmbeddingRequest(TextsRequest):
    """Texts to embed."""

    encoding_format: Literal["float", "base64"] | None = None
    """A vector comes as a list of numbers with `float`, the default, and as float32 bytes with `base64`."""
    dimensions: int | None = None
    """Only this many of a vector's first values are kept."""
    input_type: str | None = None
    """This chooses the model's own prompt for the kind of text, such as `query` or `document`."""
    embed_dtype: Annotated[Any, only("float32")] = None
    """This is the type of a vector's values. Only `float32` is supported."""
    endianness: Annotated[Any, only("little", "native")] = None
    """This is the order of bytes in base64. Only `little` and `native` are supported, and mean the same."""


class ClassifyRequest(TextsRequest):
    """Texts to classify."""


class PairsRequest(PoolingRequest):
    """Queries and documents. A limit of 0 is none."""

    synonyms: ClassVar = _SYNONYMS | {"chat_template_kwargs": _instruction}

    max_tokens_per_query: int | None = Field(default=None, ge=0)
    """A query is cut to this many tokens. 0 sets no limit."""
    max_tokens_per_doc: int | None = Field(default=None, ge=0)
    """A document is cut to this many tokens. 0 sets no limit."""
    instruction: str | None = None
    """This says what makes a document relevant, for a reranker that has a place for it. Others refuse it."""


class ScoreRequest(PairsRequest):
    """One query with many documents, or a query for each."""

    queries: str | Strings = Field(validation_alias=AliasChoices("queries", "text_1", "data_1", "query"))
    """This is one query for all documents, or one for each. It may also be called `text_1`, `data_1` or `query`."""
    documents: str | Strings = Field(validation_alias=AliasChoices("documents", "text_2", "data_2", "items"))
    """These are the texts to score. They may also be called `text_2`, `data_2` or `items`."""


class RerankRequest(PairsRequest):
    """Documents to put in the order of how well they suit a query."""

    without_effect: ClassVar = {"max_chunks_per_doc": (1,)}

    query: str | Json
    """The documents are ranked by how well they suit this text. It may be an object with a `text`."""
    documents: str | Documents
    """These are the documents to rank, as strings or as objects with a `text`."""
    top_n: int | None = Field(default=None, ge=0)
    """Only this many of the best documents are returned. 0 returns all, as the default does."""
    return_documents: bool | None = None
    """If false, a result has its document's index and score, and not the document itself."""
    rank_fields: Strings | None = Field(default=None, max_length=64)
    """These fields of a document that is an object are read in place of its `text`."""
    max_chunks_per_doc: int | None = None
    """This has no effect, since a document is never split."""
