"""A model looks something up with a tool and then answers, through OpenAI's SDK.

treadle serve HuggingFaceTB/SmolLM2-1.7B-Instruct -q q8 --chat-template examples/chatml_tools.jinja
python examples/tool_loop.py http://127.0.0.1:8000/v1
"""

import json
import sys

from openai import OpenAI

METRES_IN_STOCK = {"linen": 42, "wool": 7, "silk": 0}
TOOL = {
    "name": "metres_in_stock",
    "description": "Tells how many metres of a fabric the shop has.",
    "parameters": {"type": "object", "properties": {"fabric": {"enum": list(METRES_IN_STOCK)}}, "required": ["fabric"]},
    "strict": True,
}

client = OpenAI(base_url=sys.argv[1], api_key="unused")
model = client.models.list().data[0].id
messages = [{"role": "user", "content": "How many metres of linen does the shop have?"}]
for _ in range(4):
    reply = (
        client.chat.completions.create(
            model=model,
            messages=messages,
            tools=[{"type": "function", "function": TOOL}],
            temperature=0,
            max_tokens=100,
        )
        .choices[0]
        .message
    )
    if not reply.tool_calls:
        print(reply.content)
        break
    messages.append(reply)
    for call in reply.tool_calls:
        print(f"[{call.function.name}({call.function.arguments})]")
        metres = METRES_IN_STOCK[json.loads(call.function.arguments)["fabric"]]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"metres": metres})})
