"""Does a user's main job with the Treadle that is installed beside this Python, and needs nothing else.

It asks the command a question, and then a server that holds a chat model and an embedder. tests/install.sh runs it.
"""

import json
import subprocess

import httpx

from benchmarks.servers import TREADLE, running

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "What is the capital of France?"
CHAT = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 24}
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def check_command():
    command = [TREADLE, "generate", CHAT_MODEL, "-q", "q8", "--chat", "--temperature", "0", QUESTION]
    answer = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Paris" in answer, answer


def check_server(client):
    def post(route, **body):
        return client.post(route, json=body).raise_for_status()

    answer = post("/v1/chat/completions", **CHAT).json()["choices"][0]["message"]["content"]
    assert "Paris" in answer, answer
    assert "Paris" in post("/v1/chat/completions", **CHAT, stream=True).text
    assert post("/v1/messages", **CHAT, model=CHAT_MODEL).json()["content"][0]["text"] == answer
    response = post("/v1/responses", input=QUESTION, temperature=0, max_output_tokens=CHAT["max_tokens"]).json()
    assert response["output"][0]["content"][0]["text"] == answer

    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    structured = post("/v1/chat/completions", **CHAT, response_format=response_format).json()
    assert json.loads(structured["choices"][0]["message"]["content"]) == {"city": "Paris"}

    (vector,) = post("/v1/embeddings", input=QUESTION).json()["data"]
    assert len(vector["embedding"]) == 384

    assert client.post("/v1/chat/completions", json=CHAT | {"temperature": "hot"}).status_code == 400
    for page in ["/", "/docs", "/openapi.json", "/metrics"]:
        client.get(page).raise_for_status()


if __name__ == "__main__":
    check_command()
    # A download would count against the time that a server has to start.
    subprocess.run([TREADLE, "pull", EMBEDDER], check=True)
    serve = [TREADLE, "serve", CHAT_MODEL, EMBEDDER, "-q", "q8"]
    with running(serve) as server, httpx.Client(base_url=server.url, timeout=120) as client:
        check_server(client)
