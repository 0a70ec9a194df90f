"""`treadle run-batch`"""

import asyncio
import json
import subprocess
import time

import httpx
import pytest
from anthropic.types import Message
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from benchmarks.servers import running
from tests.support import TREADLE, run_cli, wait_until
from treadle import AsyncLLM, EngineArgs, EngineStateError
from treadle.cli.batch_client import BatchClient
from treadle.cli.batch_format import BatchFormat
from treadle.cli.file_job import FileJob
from treadle.server.service import Service
from treadle.server.settings import ServerSettings

HELLO = [{"role": "user", "content": "天気"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_completion_tokens": 5, "logprobs": True, "n": 2},
    "/v1/completions": {"prompt": ["one", "two"], "max_tokens": 5},
    "/v1/responses": {"input": "one", "max_output_tokens": 5},
    "/v1/messages": {"messages": HELLO, "max_tokens": 5},
}
SDK_TYPES = dict(zip(BODIES, [ChatCompletion, Completion, Response, Message], strict=True))
# These differ from one answer to the next, or with what the cache happens to hold.
INCIDENTAL = {"id", "created", "created_at", "completed_at", "cached_tokens", "cache_read_input_tokens", "input_tokens"}


def line(custom_id, url="/v1/completions", **body):
    body = body or {"prompt": "one", "max_tokens": 4}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def lasting(value):
    if isinstance(value, dict):
        return {name: lasting(each) for name, each in value.items() if name not in INCIDENTAL}
    return list(map(lasting, value)) if isinstance(value, list) else value


@pytest.fixture
def batch(tiny_folder, tmp_path):
    class Batch:
        input, output = tmp_path / "batch.jsonl", tmp_path / "results.jsonl"
        arguments = ("run-batch", "-i", input, "-o", output, "--model", tiny_folder, "--num-threads", 1)

        def run(self, lines=None, *flags):
            if lines is not None:
                self.input.write_text("\n".join(lines), errors="surrogateescape")
            return run_cli(*self.arguments, *flags)

        def results(self):
            return list(map(json.loads, self.output.read_text().splitlines()))

        def answers(self):
            return [(result["custom_id"], lasting(result["response"]["body"])) for result in self.results()]

    return Batch()


def test_each_route_answers_as_the_server_does(batch, tiny_folder):
    flags = (
        *("--served-model-name", "tiny"),
        *("--chat-template", "{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}"),
        *("--default-chat-template-kwargs", '{"greeting": "Good morning. "}'),
    )
    bodies = {url: body | {"model": "tiny", "seed": 3} for url, body in BODIES.items()}
    run = batch.run([line(url, url, **body) for url, body in bodies.items()], *flags)
    assert (run.returncode, run.stdout) == (0, "")
    # The model's description and the summary, and no line for each request.
    assert run.stderr.splitlines()[1:] == ["4 requests (0 from an earlier run): 4 answered, 0 error"]

    with running([TREADLE, "serve", "--model", tiny_folder, "--num-threads", 1, *flags]) as server:
        served = [(url, lasting(httpx.post(server.url + url, json=body).json())) for url, body in bodies.items()]
    assert batch.answers() == served
    for result in batch.results():
        assert list(result) == ["id", "custom_id", "response", "error"]
        assert list(result["response"]) == ["status_code", "request_id", "body"]
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        SDK_TYPES[result["custom_id"]].model_validate(result["response"]["body"])
    assert len({result["id"] for result in batch.results()}) == 4


def test_a_file_for_another_service_is_answered_under_the_models_own_name(batch):
    lines = [line(number, "/chat/completions", model="gpt-4o", messages=HELLO, max_tokens=1) for number in range(3)]
    run = batch.run(lines, "--served-model-name", "tiny")
    assert [(custom_id, body["model"]) for custom_id, body in batch.answers()] == [
        (0, "tiny"),
        (1, "tiny"),
        (2, "tiny"),
    ]
    assert run.stderr.count("gpt-4o") == 1


def test_what_is_ignored_is_named_in_its_result_and_refused_when_strict(batch):
    lines = [line(name, prompt="one", max_tokens=1, keep_alive="5m") for name in "ab"]
    lines.append(line("c", prompt="one", max_tokens=1, model="gpt-4o"))
    assert batch.run(lines).stderr.count("keep_alive") == 1
    assert [result["response"].get("ignored") for result in batch.results()] == ["keep_alive", "keep_alive", None]
    batch.output.unlink()
    batch.run(None, "--strict-requests")
    assert [result["response"]["status_code"] for result in batch.results()] == [400, 400, 200]


def test_bad_lines_fail_alone_and_are_tried_again(batch):
    bad = {
        "not valid JSON": "{oops",
        "not UTF-8": '{"custom_id": "\udcff"}',
        "not a JSON object": "[1]",
        "needs a custom_id": line(None),
        "custom_id, as a string": line(["a"]),
        "duplicate of that of line 1": line("good"),
        "needs a url": line("a", None),
        "'/v1/images/edits' is not supported": line("b", "/v1/images/edits"),
        "'/metrics' is not supported": line("c", "/metrics"),
        "method must be POST": line("d").replace("POST", "GET"),
        "needs a body": '{"custom_id": "e", "url": "/v1/completions", "body": "one"}',
        "stream must be false": line("f", prompt="one", stream=True),
        "temperature must be": line("g", prompt="one", temperature=-1),
        "the body is not valid JSON": line("h", prompt="one", temperature=float("nan")),
        "messages": line("i", "/v1/messages", max_tokens=1),
    }
    run = batch.run([line("good"), *bad.values(), line("last", prompt="one", stream=False)])
    assert run.returncode == 1
    first, *failures, last = batch.results()
    assert (first["error"], last["error"]) == (None, None)
    for number, (cause, result) in enumerate(zip(bad, failures, strict=True), 2):
        assert (result["response"]["status_code"], result["response"]["body"]) == (400, None)
        # Where OpenAI has it, and where vLLM has.
        assert cause in result["error"]["message"]
        assert cause in result["error"]["error"]["message"]
        assert f"line {number}: {result['error']['message']}" in run.stderr
    assert [result["custom_id"] for result in failures] == [*[None] * 5, "good", *"abcdefghi"]

    # The second line comes first in the file, but "last" has been answered.
    mended = [line("last"), *map(line, range(len(bad) - 1))]
    run = batch.run([line("good"), *mended, line("last", prompt="one", stream=False)])
    assert "17 requests (2 from an earlier run): 16 answered, 1 error" in run.stderr
    results = batch.results()
    assert [result["custom_id"] for result in results] == ["good", "last", *range(len(bad) - 1), "last"]
    assert "duplicate of that of line 17" in results[1]["error"]["message"]
    assert (results[0], results[-1]) == (first, last)


def test_results_end_in_the_order_of_the_input_and_no_line_meets_a_full_queue(batch):
    """Together the lines have more prompts than a server would queue. The early ones take longest."""
    lines = [line(number, prompt=["a"] * 60, max_tokens=20 - number, ignore_eos=True) for number in range(20)]
    assert batch.run(lines).returncode == 0
    assert [result["custom_id"] for result in batch.results()] == list(range(20))


def test_a_killed_run_goes_on_to_what_an_unbroken_one_gives(batch):
    urls = list(BODIES) * 100
    flags = "--seed", "1", "--max-num-seqs", "4"
    batch.input.write_text("\n".join(line(number, url, **BODIES[url]) for number, url in enumerate(urls)))
    process = subprocess.Popen([TREADLE, *map(str, batch.arguments), *flags])
    while process.poll() is None and not (batch.output.exists() and batch.output.read_bytes().count(b"\n") > 2):
        time.sleep(0.01)
    process.kill()
    process.wait()
    *kept, last = batch.output.read_bytes().splitlines(keepends=True)
    assert 0 < len(kept) < len(urls) - 1
    batch.output.write_bytes(b"".join(kept) + last[: len(last) // 2])

    assert f"400 requests ({len(kept)} from an earlier run): 400 answered" in batch.run(None, *flags).stderr
    assert set(kept) < set(batch.output.read_bytes().splitlines(keepends=True))
    continued = batch.answers()
    batch.output.unlink()
    batch.run(None, "--seed", 1)
    assert continued == batch.answers()
    # Equal bodies on different lines are separate draws.
    assert len({json.dumps(body) for _, body in continued}) > 300


def test_a_rerun_refuses_what_would_mix_results_or_destroy_a_file(batch, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages }}")
    flags = "--chat-template", template
    batch.run([line("a"), line("b")], *flags)
    before = batch.output.read_bytes()
    for other in [
        ("--seed", 1),
        ("--generation-config", "vllm"),
        ("--trust-special-tokens",),
        ("--logprobs-mode", "raw_logits"),
    ]:
        assert "other defaults" in batch.run(None, *flags, *other).stderr
    assert "line 2 of" in batch.run([line("a"), line("c")], *flags).stderr
    assert "2 from an earlier run" in batch.run([line("a"), line("b")], *flags, "--max-num-seqs", 3).stderr
    template.write_text("{{ messages[0] }}")
    assert "other defaults" in batch.run(None, *flags).stderr
    assert batch.output.read_bytes() == before

    foreign = '{"id": "batch_req_1", "custom_id": "a", "response": null, "error": {"code": "batch_expired"}}\n'
    for content in (foreign, batch.input.read_text()):
        batch.output.write_text(content)
        assert "is not a result" in batch.run().stderr
        assert batch.output.read_text() == content


@pytest.mark.parametrize("flag", ["--input-file", "--output-file"])
def test_a_url_is_refused_by_name(batch, flag):
    run = batch.run([line("a")], flag, "file:///batch.jsonl")
    assert (run.returncode, run.stderr) == (1, f"error: {flag} is a URL, and only local files are supported\n")


def test_results_can_go_to_a_pipe_and_vllms_idle_flags_are_taken(batch):
    idle = "--enable-prompt-tokens-details", "--max-log-len", 9, "--response-role", "assistant"
    separators = "a\u2028b\u2029c\x85d"
    run = batch.run([line(separators)], "-o", "/dev/stdout", *idle)
    assert [json.loads(each)["custom_id"] for each in run.stdout.splitlines()] == [separators]


def run_in_process(batch, args, before_step):
    """`before_step` is given the engine."""
    job = FileJob(batch.input, batch.output, BatchFormat(), args, {})
    llm = AsyncLLM(args)
    engine = llm.llm_engine
    forward = engine.infer_engine.forward

    def watched_forward(inputs):
        before_step(engine)
        return forward(inputs)

    engine.infer_engine.forward = watched_forward
    try:
        with job.recording("checkpoint") as record:
            asyncio.run(BatchClient(Service(llm, ServerSettings(["tiny"])), job).run(record))
    finally:
        llm.shutdown()


def test_the_window_stays_full_behind_a_long_answer_and_is_never_exceeded(batch, tiny_folder):
    long_answer = line("long", prompt="one", max_tokens=500, ignore_eos=True)
    batch.input.write_text("\n".join([long_answer, *map(line, range(60))]))
    in_flight = []

    def wait_for_a_full_window(engine):
        if batch.output.read_bytes().count(b"\n") < 40:
            wait_until(lambda: engine.get_num_unfinished_requests() >= 8)
        in_flight.append(engine.get_num_unfinished_requests())

    run_in_process(batch, EngineArgs(tiny_folder, max_num_seqs=4, num_threads=1), wait_for_a_full_window)
    assert max(in_flight) == 8
    assert [result["custom_id"] for result in batch.results()].index("long") >= 40


def test_a_failed_engine_ends_the_run_and_blames_no_line(batch, tiny_folder):
    batch.input.write_text("\n".join(map(line, range(60))))

    def fail_after_some_results(engine):
        if batch.output.stat().st_size:
            raise RuntimeError("the loom has jammed")

    with pytest.raises(EngineStateError, match="the same command continues"):
        run_in_process(batch, EngineArgs(tiny_folder, max_num_seqs=2, num_threads=1), fail_after_some_results)
    assert {result["error"] for result in batch.results()} == {None}
