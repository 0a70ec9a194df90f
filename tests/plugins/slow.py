"""Marks a test `slow` by what it uses, so that `make quick` leaves it out. Any other slow test marks itself."""

import dis
import functools
import inspect
import re

import pytest

# A test is slow if it, or a helper or fixture in its own file, mentions one of these or has it as a fixture.
SLOW_NAMES = {
    # Real checkpoints.
    *("GPT2", "SMOL", "real", "reference"),
    # Other processes: the commands, servers, a browser, Ray and llama.cpp's converter.
    *("TREADLE", "run_cli", "running", "subprocess", "sync_playwright", "chromium", "ray", "run_converter"),
    # Torch's back end.
    *("TorchBackend", "needs_triton"),
}
# Or if its parameters name torch's back end, a torch device, Ray, or a real checkpoint.
SLOW_PARAMETERS = re.compile(r"\b(torch|cpu|cuda|ray|ray_serve|HuggingFaceTB|openai-community)\b")
SLOW_FILES = {"test_load.py", "test_manual.py", "test_ranks.py", "test_ray.py", "test_torch.py"}


@functools.cache
def _global_names(code):
    names = {each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"}
    for constant in code.co_consts:
        if inspect.iscode(constant):
            names |= _global_names(constant)
    return names


def _names_used(item):
    """Its fixtures, and the globals that it reaches through functions of its own file."""
    module = vars(item.module)
    pending, used = [item.originalname, *item.fixturenames], set()
    while pending:
        name = pending.pop()
        if name in used:
            continue
        used.add(name)
        function = inspect.unwrap(module[name]) if callable(module.get(name)) else None
        if inspect.isfunction(function) and function.__globals__ is module:
            pending += _global_names(function.__code__)
    return used


def _is_slow(item):
    parameters = item.name.partition("[")[2]
    return item.path.name in SLOW_FILES or SLOW_PARAMETERS.search(parameters) or _names_used(item) & SLOW_NAMES


# It has to come before the selection by `-m`.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _is_slow(item):
            item.add_marker("slow")
