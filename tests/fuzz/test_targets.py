"""The fuzzer's targets still work, which needs no fuzzer."""

from contextlib import closing
from random import Random
from types import SimpleNamespace

import pytest

from tests.fuzz.target import outcome_of, source_files
from tests.fuzz.targets import TARGETS
from treadle import CheckpointError, EngineStateError


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_accepts_its_seeds_and_bears_a_few_changes(name, tmp_path):
    with closing(TARGETS[name](tmp_path)) as target:
        assert all(source_files([pattern]) for pattern in (*target.sources, *target.guides))
        seeds, random = list(target.seeds()), Random(0)
        assert [outcome_of(target, seed) for seed in seeds] == [None] * len(seeds)
        changed = {target.mutate(random.choice(seeds), random) for _ in range(10)} - {None, *seeds}
        assert changed
        for data in sorted(changed):
            outcome_of(target, data)


def _hide_an_accident(data):
    try:
        return {}["tokens"]
    except KeyError as error:
        raise CheckpointError(f"the file is damaged: {error}") from None


def _raising(error):
    def run(data):
        raise error

    return run


@pytest.mark.parametrize(
    "run",
    [
        _hide_an_accident,
        _raising(CheckpointError("the file has\ntwo lines")),
        _raising(CheckpointError("the file has " + "x" * 1000)),
        _raising(CheckpointError("damaged")),
        _raising(EngineStateError("the engine has failed")),
        _raising(ValueError("it is not one of ours")),
    ],
)
def test_an_unclear_error_is_a_finding(run):
    with pytest.raises((AssertionError, EngineStateError, ValueError)):
        outcome_of(SimpleNamespace(run=run), b"")
