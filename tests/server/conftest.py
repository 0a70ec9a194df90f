import contextlib
import threading
from types import SimpleNamespace

import anthropic
import openai
import pytest

from benchmarks.servers import running
from tests.server.browser import chromium, page  # noqa: F401
from tests.support import ROOT, SMOL, TREADLE, loopback_client, wait_until
from treadle import AsyncLLM, EngineArgs
from treadle.server.catalog.catalog import Catalog
from treadle.server.process import Server, bind
from treadle.server.service import Service
from treadle.server.settings import ServerSettings

LONG_CONTEXT = {"max_position_embeddings": 8192}


@pytest.fixture(scope="session")
def smol_url(real):
    # A download would count against the time that the server has to start.
    real(SMOL, "native")
    with running([TREADLE, "serve", SMOL, "--dtype", "float32", "--served-model-name", "smol"]) as server:
        yield server.url


@pytest.fixture(scope="session")
def tools_url(real):
    real(SMOL, "native")
    flags = (
        "--chat-template",
        ROOT / "examples/chatml_tools.jinja",
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "hermes",
    )
    with running([TREADLE, "serve", SMOL, "-q", "q8", "--served-model-name", "smol", *flags]) as server:
        yield server.url


@pytest.fixture
def client(smol_url):
    with openai.OpenAI(base_url=f"{smol_url}/v1", api_key="none", max_retries=0) as sdk:
        yield sdk


class Gate:
    """Stands before the model, and lets a test hold the engine within a step."""

    def __init__(self, forward):
        self._forward, self._permits, self.closed, self.waiting = forward, threading.Semaphore(0), False, False

    def __call__(self, inputs):
        if self.closed:
            self.waiting = True
            self._permits.acquire()
        return self._forward(inputs)

    def allow_a_step(self):
        wait_until(lambda: self.waiting)
        self.waiting = False
        self._permits.release()

    def open(self):
        self.closed = False
        self._permits.release()


@pytest.fixture
def serve(tiny_folder):
    """Starts the real server on a thread, where a test can see and steer its engine."""
    with contextlib.ExitStack() as stack:

        def start(engine_args=None, model=tiny_folder, port=0, **settings):
            llm = AsyncLLM(EngineArgs(model, **engine_args or {}))
            stack.callback(llm.shutdown)
            engine = llm.llm_engine
            engine.infer_engine.forward = gate = Gate(engine.infer_engine.forward)
            service = Service(llm, ServerSettings(["tiny"], **{"shutdown_timeout": 0} | settings))
            server = Server(Catalog.of(service))
            listener = stack.enter_context(bind("127.0.0.1", port))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()

            def stop():
                if thread.is_alive():
                    server.handle_exit(0, None)
                thread.join()

            stack.callback(stop)
            stack.callback(gate.open)
            wait_until(lambda: server.started)
            port = listener.getsockname()[1]
            headers = {"Authorization": f"Bearer {settings['api_key']}"} if "api_key" in settings else {}
            http = stack.enter_context(loopback_client(port, headers=headers, timeout=60))
            return SimpleNamespace(
                http=http,
                service=service,
                engine=engine,
                gate=gate,
                port=port,
                thread=thread,
                stop=stop,
                url=f"http://127.0.0.1:{port}",
            )

        yield start


@pytest.fixture
def scripted(serve):
    """A server with tools and both SDKs, whose model writes whatever `says` is set to, a byte in each step."""
    with contextlib.ExitStack() as stack:

        def start(engine_args=None, **settings):
            settings.setdefault("chat_template", (ROOT / "examples/chatml_tools.jinja").read_text())
            server = serve({"max_model_len": 8192, "hf_overrides": LONG_CONTEXT} | (engine_args or {}), **settings)
            front_end = server.engine.front_end
            make_requests = front_end.make_requests

            def make_scripted_requests(prompts, params, *others):
                ((request_id, prompt),) = prompts.items()
                server.prompt = prompt["prompt"]
                script = params.replace(structured_outputs={"choice": [server.says]})
                return make_requests({request_id: dict(prompt)}, script, *others)

            front_end.make_requests = make_scripted_requests
            options = {"api_key": "none", "max_retries": 0}
            server.says = "Yes."
            server.openai = stack.enter_context(openai.OpenAI(base_url=f"{server.url}/v1", **options))
            server.anthropic = stack.enter_context(anthropic.Anthropic(base_url=server.url, **options))
            return server

        yield start
