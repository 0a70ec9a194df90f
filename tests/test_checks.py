"""The checks around the tests can fail: those of skips, of slow tests and of digests."""

import os
import subprocess

import pytest

from tests.support import ROOT

pytest_plugins = ["pytester"]

SKIPS = {
    "in a test": "def test(): pytest.skip({reason!r})",
    "by a mark": "@pytest.mark.skipif(True, reason={reason!r})\ndef test(): ...",
    "in a fixture": "@pytest.fixture\ndef tool(): pytest.skip({reason!r})\ndef test(tool): ...",
    "of a file": "pytest.skip({reason!r}, allow_module_level=True)",
}


@pytest.mark.parametrize("place", SKIPS)
@pytest.mark.parametrize(
    ("reason", "flags", "passes"),
    [
        ("a tool is missing", ["--strict-skips"], False),
        ("a tool is missing", ["--strict-skips", "--expect-skip", "another is missing"], False),
        ("a tool is missing", ["--strict-skips", "--expect-skip", "a tool is missing"], True),
        ("a tool is missing", [], True),
        ("there is no GPU", ["--strict-skips"], True),
    ],
)
def test_only_an_expected_skip_passes_in_ci(run_pytest, pytester, place, reason, flags, passes):
    pytester.makepyfile(
        test_skips=f"import pytest\n{SKIPS[place].format(reason=reason)}", test_passes="def test(): ..."
    )
    result = run_pytest("-p", "tests.plugins.skips", *flags)
    assert (result.ret == pytest.ExitCode.OK) == passes
    assert (f"unexpected skip: {reason}" in result.stdout.str()) != passes


@pytest.fixture
def run_pytest(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    return pytester.runpytest_inprocess


def test_a_test_is_slow_by_what_it_uses(run_pytest, pytester):
    pytester.makeini("[pytest]\nmarkers = slow")
    pytester.makepyfile("""
        import pytest
        SMOL = run_cli = None
        def helper(): return [run_cli for _ in "a"]
        @pytest.fixture
        def real(): ...
        @pytest.fixture
        def model(real): ...
        @pytest.fixture
        def command(): return helper()

        def test_name(): SMOL
        def test_helper(): helper()
        def test_fixture_of_a_fixture(model): ...
        def test_helper_of_a_fixture(command): ...
        @pytest.mark.parametrize("backend", ["native", "torch"])
        def test_parameter(backend): ...
        def test_attribute(): (1).real
    """)
    result = run_pytest("-p", "tests.plugins.slow", "-m", "not slow", "--collect-only", "-q")
    quick = [line.partition("::")[2] for line in result.outlines if "::" in line]
    assert quick == ["test_parameter[native]", "test_attribute"]


def prints(*isas, digest="0123456789abcdef"):
    return "; ".join(f"echo {digest} {isa}" for isa in isas)


def emulates(*isas, **options):
    return f'case "$*" in *same_bits*) {prints(*isas, **options)};; esac'


GOOD_RUNS = {
    **{f"build/{place}/{check}": "true" for place in ("host", "simde") for check in ("platform", "threads")},
    "build/host/same_bits": prints("portable", "avx2"),
    "build/simde/same_bits": prints("avx512_vnni", "amx"),
    "qemu-x86_64": emulates("portable"),
    "qemu-aarch64": emulates("portable", "neon_dotprod", "neon_i8mm"),
    "wine": emulates("portable\r", "avx2\r"),
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, ""),
        ({"build/host/platform": "exit 1"}, "platform failed on host"),
        ({"build/host/threads": "exit 1"}, "threads failed on host"),
        ({"build/simde/same_bits": prints("avx512_vnni", "amx") + "; exit 1"}, "same_bits failed on simde"),
        ({"build/simde/same_bits": "true"}, "no digest for avx512_vnni on simde"),
        ({"qemu-aarch64": emulates("portable", "neon_dotprod")}, "no digest for neon_i8mm on arm"),
        ({"qemu-x86_64": emulates("portable", digest="f" * 16)}, "the digests differ"),
        ({"wine": emulates("portable", "avx2", digest="f" * 16)}, "the digests differ"),
    ],
)
def test_make_emulate_needs_every_digest_and_all_the_same(tmp_path, changes, message):
    for name, script in (GOOD_RUNS | changes).items():
        program = tmp_path / name
        program.parent.mkdir(parents=True, exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = [ROOT / "tests/same_digests.sh", "host", "simde", "nehalem", "arm", "windows"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == (1 if message else 0)
    assert message in result.stderr
