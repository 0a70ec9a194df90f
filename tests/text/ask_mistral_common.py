"""Run as a program: reads texts and chats by the path of a tekken.json, and prints mistral-common's ids for them."""

import json
import sys

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer


def ids_of(tokenizer, question):
    if isinstance(question, str):
        return tokenizer.instruct_tokenizer.tokenizer.encode(question, bos=True, eos=False)
    return tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(**question)).tokens


if __name__ == "__main__":
    answers = {}
    for path, questions in json.load(sys.stdin).items():
        tokenizer = MistralTokenizer.from_file(path)
        answers[path] = [ids_of(tokenizer, question) for question in questions]
    json.dump(answers, sys.stdout)
