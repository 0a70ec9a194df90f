"""Writes a chat template for a version of tekken.json. Mistral has its format in code, and often publishes no template.

A template has only the markers of its version, since those show how answers are to be read. It refuses what the
format does not allow, and the front end then adapts the conversation.
"""

import json
from collections.abc import Mapping
from string import Template
from typing import Any

_VERSIONS = {"v3": 3, "v7": 7, "v11": 11, "v13": 13, "v15": 15}

_FRAME = """\
{%- set users = namespace(first=none, last=none) %}
{%- for message in messages if message.role not in ["system", "user", "assistant", "tool"] %}
    {{- raise_exception("the role " ~ message.role ~ " is unknown") }}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role in ["user", "assistant"] and not loop.first and loop.previtem.role == message.role %}
        {{- raise_exception("two messages in a row have the role " ~ message.role) }}
    {%- elif message.role == "user" %}
        {%- set users.first = users.first or loop.index %}
        {%- set users.last = loop.index %}
    {%- endif %}
{%- endfor %}
{%- if not users.first %}
    {{- raise_exception("there is no message from the user") }}
{%- endif %}
{%- macro checked(id) %}
    {%- if id is not string or id | length != 9 %}
        {{- raise_exception("the id of a tool call must have nine characters") }}
    {%- endif %}
    {{- id }}
{%- endmacro %}
{{- "<s>" }}
{%- for message in messages %}
    {%- if message.role == "system" %}
        $system
    {%- elif message.role == "user" %}
        {%- set is_last_user = loop.index == users.last %}
        {%- if loop.index == users.$place_of_tools %}
            {%- for tool in tools or [] %}
                {%- set function = {
                    "name": tool.function.name,
                    "description": tool.function.description or "",
                    "parameters": tool.function.parameters or {},
                } %}
                {{- "[AVAILABLE_TOOLS][" if loop.first else ", " }}
                {{- {"type": "function", "function": function} | tojson }}
                {{- "][/AVAILABLE_TOOLS]" if loop.last else "" }}
            {%- endfor %}
            $settings
        {%- endif %}
        {{- "[INST]" }}
        $system_in_user
        {{- message.content ~ "[/INST]" }}
    {%- elif message.role == "assistant" %}
        $content
        {%- for call in message.tool_calls or [] %}
            $call
        {%- endfor %}
        {{- "</s>" }}
    {%- else %}
        {{- "[TOOL_RESULTS]" ~ $result ~ "[/TOOL_RESULTS]" }}
    {%- endif %}
{%- endfor %}"""

_SYSTEM = '{{- "[SYSTEM_PROMPT]" ~ message.content ~ "[/SYSTEM_PROMPT]" }}'
_SYSTEM_IN_USER = r"""
        {%- for system in messages if is_last_user and system.role == "system" and system.content %}
            {{- system.content ~ "\n\n" }}
        {%- endfor %}"""

_CONTENT = '{{- message.content.rstrip(" ") }}'
_CONTENT_WITHOUT_CALLS = '{{- "" if message.tool_calls else message.content.rstrip(" ") }}'
_CONTENT_AFTER_THOUGHT = """
        {%- set thought = message.reasoning or message.reasoning_content %}
        {{- "[THINK]" ~ thought ~ "[/THINK]" ~ message.content if thought else message.content.rstrip(" ") }}"""

_CALL_IN_LIST = """
            {{- "[TOOL_CALLS][" if loop.first else ", " }}
            {{- {"name": call.function.name, "arguments": call.function.arguments, "id": checked(call.id)} | tojson }}
            {{- "]" if loop.last else "" }}"""
_CALL_WITH_ID = """
            {{- "[TOOL_CALLS]" ~ call.function.name ~ "[CALL_ID]" ~ checked(call.id) }}
            {{- "[ARGS]" ~ call.function.arguments | tojson }}"""
_CALL = '{{- "[TOOL_CALLS]" ~ call.function.name ~ "[ARGS]" ~ call.function.arguments | tojson }}'

# A result that looks like JSON is embedded as it is, and any other as a string.
_RESULT_IN_OBJECT = """'{"content": '
            ~ (message.content if message.content[:1] ~ message.content[-1:] in ["{}", "[]"]
                else message.content | tojson)
            ~ ', "call_id": ' ~ checked(message.tool_call_id) | tojson ~ '}'"""
_RESULT_WITH_ID = 'checked(message.tool_call_id) ~ "[TOOL_CONTENT]" ~ message.content'

_SETTINGS = """
            {%- set effort = reasoning_effort or $default %}
            {%- if effort not in $values %}
                {{- raise_exception("reasoning_effort must be one of " ~ $values | join(", ")) }}
            {%- endif %}
            {{- "[MODEL_SETTINGS]" ~ {"reasoning_effort": effort} | tojson ~ "[/MODEL_SETTINGS]" }}"""


def _settings(effort: Mapping[str, Any]) -> str:
    return Template(_SETTINGS).substitute({name: json.dumps(effort[name]) for name in ("default", "values")})


def tekken_template(version_name: str, can_think: bool, effort: Mapping[str, Any] | None) -> str | None:
    """`effort` has the `values` of `reasoning_effort` and their `default`, if the model takes that."""
    version = _VERSIONS.get(version_name)
    if version is None:
        return None
    parts = {
        "system": "",
        "system_in_user": _SYSTEM_IN_USER,
        "place_of_tools": "last",
        "settings": _settings(effort) if effort else "",
        "content": _CONTENT_WITHOUT_CALLS,
        "call": _CALL_IN_LIST,
        "result": _RESULT_IN_OBJECT,
    }
    if version >= 7:
        parts |= {"system": _SYSTEM, "system_in_user": "", "content": _CONTENT, "result": _RESULT_WITH_ID}
    if version >= 11:
        parts |= {"call": _CALL_WITH_ID}
    if version >= 13:
        parts |= {"place_of_tools": "first", "call": _CALL, "result": "message.content"}
    if can_think:
        parts |= {"content": _CONTENT_AFTER_THOUGHT}
    return Template(_FRAME).substitute(parts)
