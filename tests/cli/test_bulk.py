import json
import subprocess
import time

import pytest

from tests.support import TREADLE, generate_one, greedy, run_cli

LINES = [
    '{"prompt": "one", "custom_id": "first"}',
    '{"messages": [{"role": "user", "content": "天気"}], "max_tokens": 3, "temperature": 1}',
    '{"prompt": "three", "n": 2, "logprobs": 1, "stop": null}',
]


@pytest.fixture
def job(tiny_folder, tmp_path):
    class Job:
        input, output = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
        arguments = ("generate", tiny_folder, "--input", input, "--output", output, "--seed", 1, "--temperature", 0)

        def run(self, content=None, max_tokens=6):
            if content is not None:
                self.input.write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
            return run_cli(*self.arguments, "--max-tokens", max_tokens)

        def results(self):
            return sorted(map(json.loads, self.output.read_bytes().splitlines()), key=lambda result: result["line"])

    return Job()


def test_results_hold_what_the_api_gives(job, tiny):
    run = job.run(LINES)
    assert (run.returncode, run.stdout) == (0, "")
    assert "3 requests (0 from an earlier run): 0 stop, 3 length, 0 error" in run.stderr
    first, second, third = job.results()
    assert first | {"check": None} == {
        "line": 1,
        "custom_id": "first",
        "text": generate_one(tiny(), "one", greedy(6)).outputs[0].text,
        "finish_reason": "length",
        "usage": {"prompt_tokens": 4, "completion_tokens": 6},
        "check": None,
    }
    assert second["usage"]["completion_tokens"] == 3
    assert [len(output["logprobs"]) for output in third["outputs"]] == [6, 6]


def test_bad_lines_are_reported_by_number_and_tried_again_once_mended(job):
    bad = [
        b"{oops",
        b"[1]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "a", "colour": 1}',
        b"{}",
        b'{"prompt": "", "custom_id": 7}',
    ]
    run = job.run(b"\xef\xbb\xbf" + b"\r\n".join([LINES[0].encode(), b"", *bad, b"  ", LINES[1].encode(), b""]))
    assert run.returncode == 1
    errors = {result["line"]: result["error"] for result in job.results() if "error" in result}
    for number, cause in enumerate(["valid JSON", "object", "UTF-8", "colour", "prompt or messages", "empty"], 3):
        assert cause in errors.pop(number)
        assert f"line {number}: " in run.stderr
    assert not errors
    run = job.run([LINES[0], "", *[LINES[2]] * 6, "", LINES[1]])
    assert (run.returncode, [result["line"] for result in job.results()]) == (0, [1, 3, 4, 5, 6, 7, 8, 10])
    assert "2 from an earlier run" in run.stderr


def test_a_chat_far_beyond_the_context_can_be_truncated_and_a_batch_line_is_sent_on(job):
    chat = {"messages": [{"role": "user", "content": "warp " * 9000}], "truncate_prompt_tokens": 20}
    job.run([json.dumps(chat), '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "one"}}'])
    truncated, misplaced = job.results()
    assert truncated["usage"]["prompt_tokens"] == 20
    assert "treadle run-batch" in misplaced["error"]


@pytest.mark.parametrize("cut", [1, 40])
def test_a_rerun_mends_a_torn_last_line(job, cut):
    job.run(LINES)
    job.output.write_bytes(job.output.read_bytes()[:-cut])
    assert job.run([*LINES, LINES[1]]).returncode == 0
    continued = job.results()
    job.output.unlink()
    job.run()
    assert continued == job.results()


def test_a_rerun_begins_a_new_line_after_a_blank_one_that_has_no_end(job):
    job.run(LINES)
    job.output.write_bytes(job.output.read_bytes() + b"\f")
    assert job.run([*LINES, LINES[1]]).returncode == 0


def test_a_killed_run_loses_nothing(job):
    job.input.write_text(
        "".join(json.dumps({"prompt": str(number), "temperature": 1}) + "\n" for number in range(3000))
    )
    process = subprocess.Popen([TREADLE, *map(str, job.arguments), "--max-tokens", "30"])
    while process.poll() is None and not (job.output.exists() and job.output.stat().st_size):
        time.sleep(0.01)
    process.kill()
    process.wait()
    kept = job.output.read_bytes()
    assert 0 < kept.count(b"\n") < 3000
    assert job.run(max_tokens=30).returncode == 0
    assert job.output.read_bytes().startswith(kept[: kept.rindex(b"\n")])
    assert [result["line"] for result in job.results()] == list(range(1, 3001))


def test_a_rerun_refuses_what_would_mix_results_or_destroy_a_file(job):
    job.run(LINES)
    before = job.output.read_bytes()
    assert "other defaults" in job.run(max_tokens=7).stderr
    assert "line 2 of" in job.run([LINES[0], LINES[2], LINES[2]]).stderr
    assert "line 3 of" in job.run(LINES[:2]).stderr
    assert job.output.read_bytes() == before
    job.output.write_text("my notes")
    assert "is not a result" in job.run(LINES).stderr
    assert job.output.read_text() == "my notes"


def test_a_rerun_goes_by_the_text_that_calibrates_and_not_by_its_name(job, tmp_path):
    def run(lines, name, text):
        (tmp_path / name).write_text(text)
        job.input.write_text("\n".join(lines))
        return run_cli(*job.arguments, "--max-tokens", 2, "-q", "q4", "--calibration", tmp_path / name)

    assert run(LINES[:1], "one.txt", "warp and weft").returncode == 0
    assert run(LINES[:2], "one.txt", "another text").returncode != 0
    assert len(job.results()) == 1
    assert run(LINES[:2], "two.txt", "warp and weft").returncode == 0
    assert len(job.results()) == 2
