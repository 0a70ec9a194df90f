"""Turns sentences into records that are sure to parse, in one batch.

python examples/extract.py [MODEL]
"""

import json
import sys

from treadle import LLM, SamplingParams, StructuredOutputsParams

ORDERS = [
    "Please send 12 metres of blue linen.",
    "I need some red wool, 3 metres will do.",
    "Could we have 40 metres of the white silk?",
]
SCHEMA = {
    "type": "object",
    "properties": {
        "fabric": {"enum": ["linen", "wool", "silk"]},
        "colour": {"type": "string", "maxLength": 20},
        "metres": {"type": "integer", "minimum": 1, "maximum": 999},
    },
    "required": ["fabric", "colour", "metres"],
    "additionalProperties": False,
}

llm = LLM(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct", quantization="q8")
chats = [[{"role": "user", "content": f"Give the fabric, colour and metres as JSON.\n\n{order}"}] for order in ORDERS]
params = SamplingParams(temperature=0, max_tokens=100, structured_outputs=StructuredOutputsParams(json=SCHEMA))
for result in llm.chat(chats, params):
    print(json.loads(result.outputs[0].text))
