"""What bulk mode and `run-batch` have in common: a results file has one writer, and the answers of one checkpoint."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import typer

from tests.checkpoint.gguf_files import write_llama
from tests.support import TREADLE, copy_model, edit_json, save_tiny_model, wait_until
from treadle import ConfigError, EngineArgs, LLMEngine
from treadle.cli import checkpoint_digest
from treadle.cli.bulk import run_bulk
from treadle.cli.checkpoint_digest import digest_as_loaded, digest_on_disk
from treadle.cli.results_file import ResultsFile
from treadle.cli.results_lock import locked
from treadle.cli.run_batch import run_batch
from treadle.server.settings import ServerSettings

CHANGED = "weights, configuration or tokenizer have changed"
IN_USE = "another run is writing"
BODY = {"prompt": "one", "max_tokens": 2}


@pytest.fixture
def model(tiny_folder, tmp_path):
    return copy_model(tiny_folder, tmp_path)


@pytest.fixture(params=["generate", "run-batch"])
def job(request, model, tmp_path):
    class Job:
        command, input, output = request.param, tmp_path / "requests.jsonl", tmp_path / "results.jsonl"

        def write_input(self, num_lines):
            fields = BODY if self.command == "generate" else {"url": "/v1/completions", "body": BODY}
            self.input.write_text("".join(json.dumps({"custom_id": n, **fields}) + "\n" for n in range(num_lines)))

        def run(self, num_lines):
            """Returns the lines of the output."""
            self.write_input(num_lines)
            args = EngineArgs(str(model), num_threads=1)
            if self.command == "generate":
                assert run_bulk(args, {}, self.input, self.output) == 0
            else:
                with pytest.raises(typer.Exit) as ending:
                    run_batch(args, ServerSettings([str(model)]), str(self.input), str(self.output))
                assert ending.value.exit_code == 0
            return self.output.read_text().splitlines()

        def check_of(self, line):
            result = json.loads(line)
            return result["check"].split(":") if self.command == "generate" else result["id"].split("-")[2:]

        def with_check(self, line, check):
            separator = ":" if self.command == "generate" else "-"
            return line.replace(separator.join(self.check_of(line)), separator.join(check))

    return Job()


def flip_last_weight(path):
    """It keeps the file's size and its time of modification."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_new_weights_under_the_old_name_are_refused_until_the_old_ones_are_back(job, model):
    lines = job.run(2)
    job.output.write_text(before := job.output.read_text() + lines[0][:30])
    flip_last_weight(model / "model.safetensors")
    for num_lines in (3, 2):
        with pytest.raises(ConfigError, match=CHANGED):
            job.run(num_lines)
        assert job.output.read_text() == before
    flip_last_weight(model / "model.safetensors")
    assert job.run(2) == lines
    assert job.run(3)[:2] == lines


def test_a_finished_job_does_not_need_its_model(job, model):
    lines = job.run(1)
    shutil.rmtree(model)
    assert job.run(1) == lines


def test_version_1_is_continued_and_kept_and_then_the_new_lines_guard_the_file(job, model):
    (line,) = job.run(1)
    _, settings, line_digest, checkpoint = job.check_of(line)
    old_line = job.with_check(line, ["1", settings, line_digest])
    job.output.write_text(old_line + "\n")
    kept, added = job.run(2)
    assert (kept, job.check_of(added)[0], job.check_of(added)[3]) == (old_line, "2", checkpoint)
    assert job.run(3)[:2] == [kept, added]
    flip_last_weight(model / "model.safetensors")
    with pytest.raises(ConfigError, match=CHANGED):
        job.run(4)


def test_an_unknown_version_and_a_check_that_lacks_its_checkpoint_are_refused(job):
    (line,) = job.run(1)
    check = job.check_of(line)
    for other in (["3", *check[1:]], ["3", *check[1:], "more"], check[:-1]):
        job.output.write_text(job.with_check(line, other) + "\n")
        with pytest.raises(ConfigError, match=r"line 1 of .* is damaged, or is from a newer Treadle"):
            job.run(2)


def test_whole_objects_are_never_dropped_as_a_torn_line(job):
    lines = job.run(2)
    for content in ("\r".join(lines), "".join(lines), lines[0].partition(",")[0] + "}", '{"line": Infinity}\n'):
        job.output.write_bytes(content.encode())
        with pytest.raises(ConfigError, match=r"line 1 of .* is not a result"):
            job.run(2)
        assert job.output.read_bytes() == content.encode()


def test_an_upgrade_does_not_block_a_rerun(job, monkeypatch):
    lines = job.run(1)
    for name, module in list(sys.modules.items()):
        if name.startswith("treadle") and "__version__" in vars(module):
            monkeypatch.setattr(module, "__version__", "99.0.0")
    assert job.run(2)[:1] == lines


def test_the_digest_of_given_files_never_changes(tmp_path):
    """Results files hold it."""
    for name in ("config.json", "tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).write_text(name)
    assert checkpoint_digest._digest(EngineArgs(str(tmp_path)), ["b", "a"]) == "43bfd69d69522bad"


def test_the_digest_follows_the_files_that_bear_on_answers_and_no_others(model, tmp_path):
    def current(**options):
        return digest_on_disk(EngineArgs(str(model), **options))

    digests = [current()]
    (model / "README.md").write_text("A model.")
    copy = shutil.copytree(model, tmp_path / "copy")
    assert current() == current(tokenizer=str(copy)) == digest_on_disk(EngineArgs(str(copy))) == digests[0]
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        edit_json(model / name, changed=True)
        digests.append(current())
    (model / "chat_template.jinja").write_text("{{ messages }}")
    digests.append(current())
    # With another tokenizer, only the model's two configurations have changed.
    assert current(tokenizer=str(copy)) == digests[2]
    (copy / "chat_template.jinja").write_text("{{ messages }}")
    digests.append(current(tokenizer=str(copy)))
    assert len(set(digests)) == len(digests)


def test_added_tokens_guard_a_file_from_the_first_line_that_knows_of_them(job, model, monkeypatch):
    (model / "added_tokens.json").write_text('{"<|pad|>": 2}')
    with monkeypatch.context() as earlier:
        earlier.setattr(checkpoint_digest, "_LATER_TOKENIZER_FILES", ())
        lines = job.run(1)
    assert job.run(2)[:1] == lines
    assert len(job.run(3)) == 3
    (model / "added_tokens.json").write_text("{}")
    with pytest.raises(ConfigError, match=CHANGED):
        job.run(4)


@pytest.mark.parametrize(
    ("name", "other", "content"),
    [
        ("tekken.json", "tokenizer.json", "{}"),
        ("added_tokens.json", "tokenizer_config.json", '{"added_tokens_decoder": {}}'),
        ("quantize_config.json", "config.json", '{"quantization_config": {}}'),
        ("quant_config.json", "config.json", '{"quantization_config": {}}'),
    ],
)
def test_a_file_counts_in_the_digest_unless_another_takes_its_place(tmp_path, name, other, content):
    def digests():
        for text in ("{}", "{ }"):
            (tmp_path / name).write_text(text)
            yield checkpoint_digest._digest(EngineArgs(str(tmp_path)), ["a"])

    for each in ("config.json", "tekken.json", "chat_template.jinja"):
        (tmp_path / each).write_text("{}")
    assert len(set(digests())) == 2
    (tmp_path / other).write_text(content)
    assert len(set(digests())) == 1


def test_the_digest_is_the_same_however_the_shards_are_loaded(tmp_path):
    save_tiny_model(tmp_path, shard_size="50KB")
    expected = digest_on_disk(EngineArgs(str(tmp_path)))
    for options in ({}, {"quantization": "q8"}, {"tensor_parallel_size": 2}):
        assert digest_as_loaded(LLMEngine(EngineArgs(str(tmp_path), **options))) == expected
    flip_last_weight(sorted(tmp_path.glob("*.safetensors"))[1])
    assert digest_on_disk(EngineArgs(str(tmp_path))) != expected


def test_a_gguf_file_is_known_by_its_bytes(tiny_folder, tmp_path):
    write_llama(path := tmp_path / "model.gguf", tiny_folder, {})
    args = EngineArgs(str(path))
    loaded = digest_as_loaded(LLMEngine(args))
    assert digest_on_disk(args) == loaded
    flip_last_weight(path)
    assert digest_on_disk(args) != loaded


def test_answers_are_not_credited_to_weights_that_were_saved_after_the_load(model):
    engine = LLMEngine(EngineArgs(str(model)))
    flip_last_weight(model / "model.safetensors")
    assert digest_as_loaded(engine) != digest_on_disk(engine.args)


def test_a_second_run_is_refused_until_the_first_is_killed(job, model):
    job.write_input(20_000)
    flags = "--input", job.input, "--output", job.output, "--max-num-seqs", "1"
    first = subprocess.Popen([TREADLE, job.command, model, *flags])
    try:
        wait_until(lambda: job.output.exists() and job.output.stat().st_size)
        first.send_signal(signal.SIGSTOP)
        os.waitpid(first.pid, os.WUNTRACED)
        before = job.output.read_bytes()
        with pytest.raises(ConfigError, match=IN_USE):
            job.run(20_000)
        assert job.output.read_bytes() == before
    finally:
        first.kill()
        first.wait()
    num_lines = before.count(b"\n") + 50
    assert len(job.run(num_lines)) == num_lines
    assert not list(job.output.parent.glob("*lock"))


def test_the_lock_is_held_while_the_file_is_read_replaced_and_sorted(job, monkeypatch):
    job.output.write_text(job.run(1)[0][:30])
    seen = set()

    def probe(name):
        method = getattr(ResultsFile, name)

        def probing(*arguments):
            method(*arguments)
            with pytest.raises(ConfigError, match=IN_USE), locked(job.output):
                pass
            seen.add(name)

        monkeypatch.setattr(ResultsFile, name, probing)

    for name in ("_read_line", "_replace_with", "sort"):
        probe(name)
    job.run(2)
    assert len(seen) == (2 if job.command == "generate" else 3)


def test_a_link_shares_the_lock_of_its_file_and_a_device_has_none(tmp_path):
    path, link = tmp_path / "results.jsonl", tmp_path / "latest.jsonl"
    link.symlink_to(path)
    with locked(path), pytest.raises(ConfigError, match=IN_USE), locked(link):
        pass
    os.mkfifo(pipe := tmp_path / "pipe")
    with locked(pipe), locked(pipe):
        assert set(tmp_path.iterdir()) == {link, pipe}


def test_a_run_that_starts_just_as_another_ends_holds_a_lock_that_a_third_sees(tmp_path, monkeypatch):
    path = tmp_path / "results.jsonl"

    def flock_after_the_other_run_has_ended(*arguments):
        monkeypatch.undo()
        (tmp_path / "results.jsonl.treadle-lock").unlink()
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", flock_after_the_other_run_has_ended)
    with locked(path), pytest.raises(ConfigError, match=IN_USE), locked(path):
        pass


def test_a_script_may_hold_a_lock_of_its_own_around_the_run(job):
    """As `flock OUTPUT.lock treadle ...` does."""
    scripts_lock = job.output.with_name(f"{job.output.name}.lock")
    with scripts_lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert len(job.run(1)) == 1
    assert scripts_lock.exists()


def test_a_file_system_without_locks_gets_a_warning_and_its_results(job, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert len(job.run(1)) == 1
    assert "cannot lock" in caplog.text
