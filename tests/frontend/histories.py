"""Templates, and random histories as clients send them."""

import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest

from tests.support import ROOT, samples
from treadle.frontend.chat import ChatRenderer
from treadle.text.answers.tools import ToolUse
from treadle.text.processor import Processor
from treadle.text.tekken_template import tekken_template

# Our own templates, each with habits that published ones have.
OWN_TEMPLATES = {
    "chatml": "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}",
    "only alternating turns": (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') or not m.content %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    ),
    "drops what it does not know": (
        "{% for m in messages if m.role in ('user', 'assistant') %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    ),
    "keeps the last system message": (
        "{{ (messages | selectattr('role', '==', 'system') | map(attribute='content') | list or ['']) | last }}"
        "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    ),
    "one strict call": (
        "{% for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}"
        "{% for name, schema in tool.function.parameters.properties.items() %}"
        "{{ name + ' ' + schema.type + ' ' + schema.description }}{{ schema.enum | join('|') }}{% endfor %}{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{% if m.tool_calls %}{% set call = m.tool_calls[0] %}"
        "{{ raise_exception('bad id') if call.id | length != 9 }}<call>{{ call.function.name }}"
        "{% for key, value in call.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}"
        "{% elif m.role == 'tool' %}{{ raise_exception('no call') if not loop.previtem.tool_calls }}"
        "{{ m.name + ': ' + m.content }}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    ),
    "arguments as text": (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.type + call.function.name + call.function.arguments }}{% endfor %}"
        "{% endfor %}"
    ),
}
SAMPLE_TEMPLATES = [
    "HuggingFaceTB-SmolLM3-3B",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "google-gemma-2-2b-it",
    "meta-llama-Llama-3.1-8B-Instruct",
    "microsoft-Phi-3.5-mini-instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
]
# The others in llama.cpp's source whose models are of a family that we run.
LLAMA_CPP_TEMPLATES = [
    "Bielik-11B-v3.0-Instruct",
    "LFM2-8B-A1B",
    "LFM2.5-8B-A1B",
    "LFM2.5-Instruct",
    "LFM2.5-VL",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "Qwen-QwQ-32B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
    "google-gemma-4-31B-it",
    "meetkai-functionary-medium-v3.1",
    "meetkai-functionary-medium-v3.2",
    "meta-llama-Llama-3.2-3B-Instruct",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "unsloth-mistral-Devstral-Small-2507",
]
EXAMPLES = [path.name for path in sorted((ROOT / "examples").glob("*.jinja"))]
TEKKEN_TEMPLATES = {f"tekken {name}": tekken_template(name, name == "v13", None) for name in ("v3", "v7", "v11", "v13")}
TEMPLATES = [*OWN_TEMPLATES, *TEKKEN_TEMPLATES, *EXAMPLES, *SAMPLE_TEMPLATES, *LLAMA_CPP_TEMPLATES]


def llama_cpp(name):
    if not os.environ.get("TREADLE_LLAMA_CPP"):
        pytest.skip("TREADLE_LLAMA_CPP does not name llama.cpp's source")
    return Path(os.environ["TREADLE_LLAMA_CPP"], "models", name)


def template(name):
    if name in OWN_TEMPLATES:
        return OWN_TEMPLATES[name]
    if name in TEKKEN_TEMPLATES:
        return TEKKEN_TEMPLATES[name]
    if name in EXAMPLES:
        return (ROOT / "examples" / name).read_text()
    if name in SAMPLE_TEMPLATES:
        return samples(f"chat-templates/{name}.jinja").read_text()
    return llama_cpp(f"templates/{name}.jinja").read_text()


def renderer_of(tokenizer, trust_special_tokens=False):
    return ChatRenderer(Processor(tokenizer), None, trust_special_tokens)


def render(renderer, source, messages, tools=None, **options):
    """Calls are forbidden, so that a template that ignores tools is given them too."""
    return renderer.render(messages, tools=tools, tool_use=ToolUse(), chat_template=source, **options)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=None, **fields):
    return say("assistant", content, tool_calls=list(calls), **fields)


def result(call_id, content):
    return say("tool", content, tool_call_id=call_id)


def tool(name, description="A tool.", /, **properties):
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [tool(name, sku={"type": "string", "description": "The article."}) for name in ("stock", "price", "colour")]
# Valid schemas of an argument, as Pydantic, Zod and people write them.
SCHEMAS = [
    {"type": "integer", "enum": [1, 2, 3], "default": 2},
    {"type": "string", "enum": ["a", None], "default": None},
    {"enum": [True, 1.5, "a"]},
    {"const": 4},
    {"type": ["string", "null"]},
    {"type": ["array", "object"], "items": {"type": ["integer", "null"]}},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": {}},
    {"type": "array", "prefixItems": [{"type": "integer"}], "items": False},
    {"type": "array", "items": [{"type": "integer"}, {"type": "string"}]},
    {"type": "array", "items": {"type": "object", "properties": {"inner": True}}},
    {"type": "object"},
    {"type": "object", "additionalProperties": True},
    {"type": "object", "additionalProperties": {"type": "number"}},
    {"type": "object", "properties": {"items": {"type": "string"}, "type": {"type": "null"}}},
    {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
    {"oneOf": [{"type": "integer", "default": 1}, {"type": "boolean"}], "default": 3},
    {"$ref": "#/$defs/Other"},
    {},
    True,
    False,
]


class RandomHistory:
    """A valid history with its tools. Each text in it is a numbered word, and `texts` has those that must be shown.

    Calls and results are given apart, since a call may have to move so that it stands beside its result.
    """

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self.texts, self.calls, self.results = [], [], []
        self.messages = [self._say("system", "developer") for _ in range(self._random.choice([0, 1, 1, 2]))]
        steps = [self._question] * 3 + [self._answer] * 2 + [self._calls] * 3
        steps += [self._note, self._legacy_call, self._stray_result]
        for _ in range(self._random.randint(0 if self.messages else 1, 8)):
            self.messages += self._random.choice(steps)()
        opening = itertools.takewhile(lambda message: message["role"] in ("system", "developer"), self.messages)
        self.opening = re.findall(r"w\d+w", str(list(opening)))
        self.tools = [self._tool(name) for name in ("stock", "price")] if self._chance(0.6) else None

    def _chance(self, probability):
        return self._random.random() < probability

    def _text(self, *kinds):
        text = f"w{next(self._numbers)}w"
        for kind in (self.texts, *kinds):
            kind.append(text)
        return text

    def _content(self, *kinds):
        if self._chance(0.08):
            return self._random.choice([None, "", []])
        if self._chance(0.25):
            return [{"type": "text", "text": self._text(*kinds)} for _ in range(self._random.randint(1, 2))]
        return self._text(*kinds) + self._random.choice(["", "", "", " <|end|>", " \ud83c", " <"])

    def _say(self, *roles):
        return say(self._random.choice(roles), self._content())

    def _reasoning(self):
        """A template may drop it by design, so it is not among the texts."""
        return {self._random.choice(["reasoning", "reasoning_content", "thinking"]): "Hm."} if self._chance(0.3) else {}

    def _question(self):
        return [self._say("user")]

    def _note(self):
        return [self._say("system", "developer")]

    def _answer(self):
        if self._chance(0.1):
            return [say("assistant", None, refusal=self._text())]
        if self._chance(0.1):
            return [say("assistant", [{"type": "refusal", "refusal": self._text()}])]
        return [self._say("assistant") | self._reasoning()]

    def _arguments(self):
        if self._chance(0.1):
            return self._random.choice(["", "{}", "null"])
        text = self._text(self.calls)
        valid = [json.dumps({"sku": text}), json.dumps({"sku": [text], "more": {"count": 1}}), {"sku": text}]
        return self._random.choice([*valid, *valid, f'{{"sku": "{text}', json.dumps([text]), json.dumps(text)])

    def _calls(self):
        content = self._content() if self._chance(0.4) else None
        form = self._random.choice(["c{}", "call_Zx81kQ0pLm{}", "toolu_01A09q90qw90lq917835lq{}", "{:09}"])
        ids = [form.format(next(self._numbers)) for _ in range(self._random.choice([1, 1, 2, 3]))]
        calls = [call(each, self._random.choice(["stock", "price"]), self._arguments()) for each in ids]
        results = [result(each, self._result_content()) for each in ids if self._chance(0.9)]
        return [calling(*calls, content=content, **self._reasoning()), *results]

    def _result_content(self):
        if self._chance(0.15):
            image = {"type": "image_url", "image_url": {"url": "data:,"}}
            return [image, {"type": "text", "text": self._text(self.results)}]
        return self._content(self.results)

    def _legacy_call(self):
        function = {"name": "stock", "arguments": self._arguments()}
        return [say("assistant", None, function_call=function), say("function", self._text(self.results), name="stock")]

    def _stray_result(self):
        """Compacting a history can leave a result whose call is gone."""
        return [result("gone", self._text(self.results))]

    def _tool(self, name):
        function = {"name": name}
        if self._chance(0.8):
            function["description"] = f"About {name}."
        if self._chance(0.9):
            properties = {
                f"{name}_{index}": self._random.choice(SCHEMAS) for index in range(self._random.randint(0, 3))
            }
            function["parameters"] = {"type": "object"} | ({"properties": properties} if properties else {})
        return {"type": "function", "function": function}
