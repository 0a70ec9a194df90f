import contextlib
import gc
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import typer

from tests.pooling.tiny_families import frame_texts, save_tiny
from tests.support import loopback_client, wait_until
from treadle.cli import serve
from treadle.cli.main import app
from treadle.server import process


@pytest.fixture(scope="session")
def run_serve():
    treadle = typer.main.get_command(app)
    return lambda *arguments: treadle.main(["serve", *map(str, arguments)], standalone_mode=False)


@pytest.fixture(scope="session")
def originals(tmp_path_factory, tiny_folder):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_folder, folder / "chat")
    save_tiny(folder / "embedder", "bert")
    save_tiny(folder / "reranker", "bert", "AutoModelForSequenceClassification", num_labels=1)
    for name in ("embedder", "reranker"):
        frame_texts(folder / name, "<|begin|> $A <|end|>", "<|begin|> $A <|end|> $B:1 <|end|>:1")
    return folder


@pytest.fixture
def folder(originals, tmp_path, monkeypatch):
    """The working folder, with the models chat, other, embedder and reranker."""
    folder = shutil.copytree(originals, tmp_path / "models")
    shutil.copytree(folder / "chat", folder / "other")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def command(folder, monkeypatch, run_serve):
    """Runs `treadle serve` on a thread, where a test can see its catalog."""
    made = []

    class Server(process.Server):
        def __init__(self, catalog):
            super().__init__(catalog)
            made.append((self, catalog))

    monkeypatch.setattr(process, "Server", Server)
    # Only the main thread can handle signals.
    monkeypatch.setattr(serve, "exit_on_sigterm", contextlib.nullcontext)
    # A catalog that closes would thaw what the tests have frozen too, and the next one would walk through all of it.
    monkeypatch.setattr(gc, "unfreeze", lambda: None)
    with contextlib.ExitStack() as stack:

        def start(*arguments):
            made.clear()
            ended = Future()

            def run():
                try:
                    ended.set_result(run_serve("--port", 0, *arguments))
                except BaseException as error:
                    ended.set_exception(error)

            threading.Thread(target=run).start()
            wait_until(lambda: ended.done() or (made and made[0][0]._loop))
            if ended.done():
                ended.result()
            ((server, catalog),) = made

            def stop():
                if not ended.done():
                    server.handle_exit(0, None)
                ended.result(30)

            port = server._listener.getsockname()[1]
            clients = stack.enter_context(ThreadPoolExecutor(8))
            stack.callback(stop)
            http = stack.enter_context(loopback_client(port, timeout=30))
            models = {model.name: model for model in catalog.models}
            return SimpleNamespace(http=http, catalog=catalog, models=models, port=port, stop=stop, clients=clients)

        yield start
