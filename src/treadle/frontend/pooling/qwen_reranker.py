"""The prompt that Qwen3-Reranker was trained on. Its first checkpoints have that only in their model card."""

from treadle.frontend.pooling.texts import Pair
from treadle.text.tokenizer import Tokenizer

_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
    ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_USUAL_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_CONTROL_TOKENS = {"<|im_start|>", "<|im_end|>", "<think>", "</think>"}


def _framed(body: str) -> str:
    # Jinja drops a template's last newline.
    return f"{_OPENING}{body}{_CLOSING}\n"


TEMPLATE = _framed(
    "<Instruct>: {{ messages[0].content if messages[0].role == 'system' else '" + _USUAL_INSTRUCTION + "' }}\n"
    "<Query>: {{ messages[-2].content }}\n"
    "<Document>: {{ messages[-1].content }}"
)
_FRAME_ALONE = _framed("{{ messages[-2].content }}{{ messages[-1].content }}")


def fits(tokenizer: Tokenizer) -> bool:
    return tokenizer.control_tokens.texts >= _CONTROL_TOKENS


def with_one_frame(pair: Pair) -> Pair:
    """Programs for servers that only join two texts write this prompt around those themselves."""
    if pair.chat_template is None and pair.query.startswith(_OPENING) and pair.document.endswith(_CLOSING):
        query, document = pair.query.removeprefix(_OPENING), pair.document.removesuffix(_CLOSING)
        return pair._replace(query=query, document=document, chat_template=_FRAME_ALONE)
    return pair
