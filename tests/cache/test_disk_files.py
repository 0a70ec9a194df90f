"""The folder of the prefix cache is private and bounded, and nothing that befalls it harms an answer."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.servers import read_metrics, running
from tests.cache.disk import NUM_SKIPPABLE, PROMPT, answer, pieces_in, run_once
from tests.support import TREADLE, random_ids, wait_until
from treadle import LLM
from treadle.engine.disk_cache import folder

# What one block of the tiny model is counted as.
FILE_BYTES = 8192


@pytest.fixture(scope="module")
def cold(tiny_folder):
    return run_once(tiny_folder, None).outputs


@pytest.fixture
def hits(tiny_folder, tmp_path, cold):
    """Answers the usual prompt on a new engine, checks the answer, and returns the tokens that were cached."""

    def run(cache_dir=tmp_path, **options):
        result = run_once(tiny_folder, cache_dir, **options)
        assert result.outputs == cold
        return result.num_cached_tokens

    return run


def test_all_is_private_whatever_the_umask(tmp_path, hits):
    previous = os.umask(0)
    try:
        hits(tmp_path / "new")
    finally:
        os.umask(previous)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_folder_that_is_a_link_or_another_users_is_not_used(tmp_path, hits, monkeypatch, caplog):
    hits(tmp_path / "ours")
    (ours,) = (tmp_path / "ours").iterdir()
    other_user = os.geteuid() + 1
    theirs = shutil.copytree(ours, tmp_path / f"treadle-prefixes-{other_user}")
    (tmp_path / "empty").mkdir()
    (tmp_path / ours.name).symlink_to(tmp_path / "empty")
    assert hits() == 0
    assert not any((tmp_path / "empty").iterdir())
    monkeypatch.setattr(os, "geteuid", lambda: other_user)
    assert hits() == 0
    assert len(list(theirs.iterdir())) == len(list(ours.iterdir()))
    assert caplog.text.count("is a link, or belongs to another user") == 2


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


def replace_with(path, make):
    path.unlink()
    make(path)


DAMAGES = {
    "a bit": lambda path, other: flip_a_bit(path, 1234),
    "the seal": lambda path, other: flip_a_bit(path, -1),
    "cut short": lambda path, other: os.truncate(path, 4096),
    "empty": lambda path, other: os.truncate(path, 0),
    "longer": lambda path, other: path.write_bytes(path.read_bytes() + b"\0"),
    "zeros": lambda path, other: path.write_bytes(bytes(path.stat().st_size)),
    "swapped": lambda path, other: shutil.copy(other, path),
    "deleted": lambda path, other: path.unlink(),
    "a pipe": lambda path, other: replace_with(path, os.mkfifo),
    "a link": lambda path, other: replace_with(path, lambda path: path.symlink_to(other)),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, hits, damage):
    hits()
    pieces = pieces_in(tmp_path)
    DAMAGES[damage](pieces[4], pieces[5])
    assert [hits(), hits()] == [4 * 16, NUM_SKIPPABLE]


def test_the_folder_may_be_deleted_under_a_running_engine(tiny_folder, tmp_path, hits):
    with LLM(tiny_folder, prefix_cache_dir=tmp_path / "cache") as llm:
        answer(llm)
        wait_until(lambda: len(pieces_in(tmp_path / "cache")) == 9)
        shutil.rmtree(tmp_path / "cache")
        # What it finds in memory is saved again.
        assert answer(llm).num_cached_tokens == NUM_SKIPPABLE
    assert hits(tmp_path / "cache") == NUM_SKIPPABLE


def test_the_least_recently_used_go_first_from_their_end_and_a_hit_in_memory_is_a_use(tiny_folder, tmp_path, hits):
    others = [random_ids(150, seed) for seed in (1, 2)]
    with LLM(tiny_folder, prefix_cache_dir=tmp_path, prefix_cache_bytes=24 * FILE_BYTES) as llm:
        for prompt in (PROMPT, others[0], PROMPT, others[1]):
            answer(llm, prompt)
    # At the 25th file, it made room for three more.
    assert len(pieces_in(tmp_path)) == 23
    assert hits() == NUM_SKIPPABLE
    assert [run_once(tiny_folder, tmp_path, prompt).num_cached_tokens for prompt in others] == [5 * 16, NUM_SKIPPABLE]


def test_the_names_of_evicted_files_are_not_interned(tiny_folder, tmp_path, hits, monkeypatch):
    """Python 3.12 never frees an interned string, and pathlib interns the parts of a path."""
    hits()
    names, interned = {path.name for path in pieces_in(tmp_path)}, set()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "intern", lambda text: interned.add(text) or text)
        run_once(tiny_folder, tmp_path, random_ids(150, seed=1), prefix_cache_bytes=12 * FILE_BYTES)
    evicted = names - {path.name for path in pieces_in(tmp_path)}
    assert evicted
    assert not evicted & interned


def test_a_prompt_that_outgrows_the_bound_keeps_its_start(tmp_path, hits):
    assert [hits(prefix_cache_bytes=8 * FILE_BYTES) for _ in range(2)] == [0, 6 * 16]
    assert len(pieces_in(tmp_path)) <= 8


@pytest.mark.parametrize("count", [b"", b"\1" + bytes(15)], ids=["lost", "damaged"])
def test_the_bound_holds_without_the_count(tiny_folder, tmp_path, hits, count):
    hits()
    next(tmp_path.glob("*/usage")).write_bytes(count)
    run_once(tiny_folder, tmp_path, random_ids(150, seed=1), prefix_cache_bytes=12 * FILE_BYTES)
    assert len(pieces_in(tmp_path)) <= 12


def test_only_our_own_files_are_deleted(tiny_folder, tmp_path, hits):
    hits()
    ours = pieces_in(tmp_path)[0].parent
    theirs = [tmp_path / ("a" * 64), tmp_path / "partial", ours / "notes.txt"]
    for path in theirs:
        path.write_bytes(bytes(99_999))
        os.utime(path, (0, 0))
    with LLM(tiny_folder, prefix_cache_dir=tmp_path, prefix_cache_bytes=2 * FILE_BYTES) as llm:
        answer(llm, random_ids(150, seed=1))
        assert llm.reset_prefix_cache(reset_connector=True)
    assert not pieces_in(tmp_path)
    assert all(path.exists() for path in theirs)


def test_engines_share_a_folder_and_its_bound(tiny_folder, tmp_path):
    def serve(quantization):
        with LLM(tiny_folder, prefix_cache_dir=tmp_path, quantization=quantization, **options) as llm:
            return [answer(llm, random_ids(150, seed % 3)).outputs for seed in range(9)]

    options = {"prefix_cache_bytes": 30 * FILE_BYTES, "num_kv_blocks": 10, "num_threads": 1}
    with ThreadPoolExecutor() as pool:
        plain, same, quantised = pool.map(serve, [None, None, "q8"])
    assert plain == same == plain[:3] * 3
    assert quantised == quantised[:3] * 3
    assert (
        20 * FILE_BYTES < sum(-(-path.stat().st_size // 4096) * 4096 for path in pieces_in(tmp_path)) <= 30 * FILE_BYTES
    )


def failing(code):
    def fail(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return fail


FAULTS = {
    "No space left": (os, "writev", failing(errno.ENOSPC)),
    "the disk is full": (os, "writev", lambda descriptor, parts: os.write(descriptor, parts[0][:99])),
    "Read-only": (os, "replace", failing(errno.EROFS)),
    "less than 1 GB": (shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20)),
    "leave no room": (shutil, "disk_usage", lambda path: SimpleNamespace(free=(1 << 30) + 99)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_disk_that_takes_nothing_is_reported_once_and_fails_no_request(tmp_path, hits, monkeypatch, caplog, fault):
    with monkeypatch.context() as patch:
        patch.setattr(*FAULTS[fault])
        assert hits(max_num_batched_tokens=32) == 0
    assert caplog.text.count("the prefix cache cannot be saved") == 1
    assert fault in caplog.text
    assert [hits(), hits()] == [0, NUM_SKIPPABLE]


def test_a_disk_that_others_have_filled_keeps_what_it_has(tiny_folder, tmp_path, hits, monkeypatch, caplog):
    hits()
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    for seed in (1, 2):
        run_once(tiny_folder, tmp_path, random_ids(150, seed))
    assert hits() == NUM_SKIPPABLE
    assert "less than 1 GB" in caplog.text


def test_a_folder_that_has_filled_the_disk_itself_goes_on_replacing_its_files(tiny_folder, tmp_path, hits, monkeypatch):
    def disk_usage(path):
        return SimpleNamespace(free=(1 << 30) + (16 - len(pieces_in(tmp_path))) * FILE_BYTES - 99)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    for seed in (1, 2, 3):
        run_once(tiny_folder, tmp_path, random_ids(150, seed))
    assert [hits(), hits()] == [0, NUM_SKIPPABLE]
    assert len(pieces_in(tmp_path)) < 16


def test_a_read_only_folder_serves_what_it_has(tiny_folder, tmp_path, hits, monkeypatch):
    run_once(tiny_folder, tmp_path, PROMPT[:70])
    for name in ("utime", "writev"):
        monkeypatch.setattr(os, name, failing(errno.EROFS))
    assert [hits(), hits()] == [64, 64]


def test_a_disk_that_cannot_be_read_or_has_no_such_folder_fails_no_request(tmp_path, hits, monkeypatch):
    hits()
    assert hits(pieces_in(tmp_path)[0] / "below a file") == 0
    monkeypatch.setattr(os, "readv", failing(errno.EIO))
    assert hits() == 0


def test_a_writer_that_is_suspended_with_the_lock_holds_nobody_up_for_ever(tiny_folder, tmp_path, hits, monkeypatch):
    run_once(tiny_folder, tmp_path, PROMPT[:70])
    monkeypatch.setattr(folder, "_LOCK_SECONDS", 0.02)
    with next(tmp_path.glob("*/usage")).open() as usage:
        fcntl.flock(usage, fcntl.LOCK_EX)
        assert [hits(), hits()] == [64, 64]


# Other processes. Their disk is slow and their queue short, so most writes are still to come when they are to end.

SLOW_DISK = """
import os, sys, time
from treadle.engine.disk_cache import store

def writev(descriptor, parts, writev=os.writev):
    time.sleep(0.1)
    return writev(descriptor, parts)

os.writev, store.MAX_QUEUED_BYTES = writev, 15_000
"""
COMMAND = [sys.executable, "-c", SLOW_DISK + "from treadle.cli.main import main; main()"]
ONE_REQUEST = f"""
import treadle
llm = treadle.LLM(sys.argv[1], prefix_cache_dir=sys.argv[2], num_kv_blocks=64)
llm.generate({{"prompt_token_ids": {PROMPT}}}, treadle.SamplingParams(max_tokens=1), use_tqdm=False)
"""
FORKS = """
import multiprocessing
child = multiprocessing.get_context("fork").Process(target=llm.generate, args=["x" * 70])
child.start()
child.join()
"""
SIGTERM_AS_THE_WRITER_STARTS = """
import signal, sys, threading

def start(thread, start=threading.Thread.start):
    start(thread)
    if thread.name == "treadle-writer":
        signal.raise_signal(signal.SIGTERM)

threading.Thread.start = start
signal.signal(signal.SIGTERM, lambda *_: (llm.close(), sys.exit()))
"""
STOPS_HALFWAY = """
import os, sys, time

def writev(descriptor, parts, writev=os.writev, counter=iter(range(99))):
    if next(counter) < 5:
        return writev(descriptor, parts)
    os.write(descriptor, parts[0][:2000])
    print(flush=True)
    time.sleep(60)

os.writev = writev
"""


def test_a_normal_exit_finishes_the_writes(tiny_folder, tmp_path, hits):
    subprocess.run([sys.executable, "-c", SLOW_DISK + ONE_REQUEST, tiny_folder, tmp_path], check=True, timeout=120)
    assert hits() == NUM_SKIPPABLE


def test_a_signal_handler_may_close_the_engine_while_it_queues_writes(tiny_folder, tmp_path, hits):
    program = SIGTERM_AS_THE_WRITER_STARTS + ONE_REQUEST + "sys.exit('no signal came')"
    subprocess.run([sys.executable, "-c", program, tiny_folder, tmp_path], check=True, timeout=30)
    assert hits() == NUM_SKIPPABLE


def test_a_child_that_is_forked_during_a_write_saves_too(tiny_folder, tmp_path, hits):
    program = SLOW_DISK + ONE_REQUEST + FORKS
    subprocess.run([sys.executable, "-c", program, tiny_folder, tmp_path], check=True, timeout=120)
    assert hits() == NUM_SKIPPABLE
    with LLM(tiny_folder, prefix_cache_dir=tmp_path) as llm:
        assert llm.generate("x" * 70)[0].num_cached_tokens == 64


def test_a_kill_in_the_middle_of_a_write_harms_nothing(tiny_folder, tmp_path, hits):
    command = [sys.executable, "-c", STOPS_HALFWAY + ONE_REQUEST, tiny_folder, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert [path.stat().st_size for path in tmp_path.glob("*/partial")] == [2000]
    assert [hits(), hits()] == [5 * 16, NUM_SKIPPABLE]
    assert not list(tmp_path.glob("*/partial"))


def test_sigterm_to_a_server_finishes_the_writes_and_the_next_one_counts_the_hits(tiny_folder, tmp_path):
    body, replies = {"prompt": PROMPT, "max_tokens": 5, "temperature": 0, "logprobs": 3}, []
    for command in (COMMAND, [TREADLE]):
        with running([*command, "serve", tiny_folder, "--prefix-cache-dir", tmp_path]) as server:
            replies.append(httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json())
            metrics = read_metrics(server.url)
            server.process.terminate()
            assert server.process.wait(60) == 0
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, NUM_SKIPPABLE]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert metrics["prefix_cache_hits_total"] == metrics["external_prefix_cache_hits_total"] == NUM_SKIPPABLE


def test_sigterm_to_another_command_finishes_the_writes(tiny_folder, tmp_path):
    flags = ["--prefix-cache-dir", tmp_path, "--max-tokens", "1"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "chat", tiny_folder, *flags], **pipes) as process:
        print("x" * 130, file=process.stdin, flush=True)
        process.stdout.readline()
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert len(pieces_in(tmp_path)) == 9
