import json
import logging
import sys
from types import SimpleNamespace

import pytest

from treadle.checkpoint import ollama_store
from treadle.cli.main import main


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """An empty store, in place of those that this machine may have."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(ollama_store, "_SERVICE_STORE", tmp_path / "service")
    return tmp_path / "ollama"


@pytest.fixture
def treadle(monkeypatch, capsys, ollama):
    """Runs a command in this process, which saves a second each time."""
    logger = logging.getLogger("treadle")
    level = logger.level

    def run(*arguments):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:  # noqa: PT012
            patch.setattr(sys, "argv", ["treadle", *map(str, arguments)])
            patch.setattr(sys, "stdin", None)
            patch.setattr(logger, "handlers", [])
            main()
        out, err = capsys.readouterr()
        code = ended.value.code
        status, err = (1, err + code) if isinstance(code, str) else (code or 0, err)
        if "--json" in arguments:
            assert status == 0, err
            return json.loads(out)
        return SimpleNamespace(status=status, out=out, err=err)

    yield run
    logger.setLevel(level)
