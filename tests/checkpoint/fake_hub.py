"""A Hub on loopback for the real client. It has the routes, headers and errors that `huggingface_hub` reads."""

import contextlib
import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

NAME = "org/model"
_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)/(?P<route>tree|revision)/(?P<revision>[^/]+)")
_FILE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


class FakeHub(ThreadingHTTPServer):
    """Serves one repository, `NAME`."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches = {}, {}
        # The paths of all requests, and the names of the files that were sent.
        self.requests, self.sent = [], []
        # The tokens that may read it, if it is gated.
        self.accepted_tokens = None
        # A mirror lists only branches, and does not say why it answers 404.
        self.is_mirror = False
        # Statuses to answer with first, and by name, those to answer a file with.
        self.next_statuses, self.file_statuses = [], {}
        # By name: the bytes that were sent of a file, and after how many its next answers break off or stall.
        self.sent_bytes, self.cuts, self.stalls_at_cuts = Counter(), {}, False
        self.has_ranges = True
        # Seconds before each answer. None is for ever.
        self.delay = 0
        self.stopped = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def publish(self, files, branch="main"):
        """Takes contents by name, and returns the commit."""
        commit = hashlib.sha1(str(len(self.commits)).encode() + repr(sorted(files.items())).encode()).hexdigest()
        self.commits[commit], self.branches[branch] = files, commit
        return commit

    def stop(self):
        self.stopped.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(path)
        if hub.stopped.wait(hub.delay):
            return
        status, headers, body = self._answer(path)
        self.send_response(status)
        if hub.is_mirror and status == 404:
            headers = {}
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self._send(unquote(path).split("/", 5)[-1], body)

    do_HEAD = do_GET

    def _send(self, name, body):
        hub = self.server
        cut = hub.cuts[name].pop(0) if hub.cuts.get(name) else None
        hub.sent_bytes[name] += len(body[:cut])
        # A client may want only the beginning.
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body[:cut])
        if cut is not None and hub.stalls_at_cuts:
            hub.stopped.wait()

    def _answer(self, path):
        hub, found = self.server, _API.fullmatch(path) or _FILE.fullmatch(path)
        if not found:
            return 404, {}, b""
        if hub.next_statuses:
            return hub.next_statuses.pop(0), {}, b""
        if self.headers.get("Authorization") == "Bearer hf_revoked":
            return 401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""
        if found["name"] != NAME:
            return (404, {}, b"") if hub.is_mirror else (401, {"X-Error-Message": "Invalid username or password."}, b"")
        revision = unquote(found["revision"])
        commit = hub.branches.get(revision, revision)
        if commit not in hub.commits or (hub.is_mirror and found.re is _API and commit == revision):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if found.re is _FILE:
            return self._file(commit, unquote(found["file"]))
        files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in hub.commits[commit]]
        return 200, {}, json.dumps(files if found["route"] == "tree" else {"id": NAME, "sha": commit}).encode()

    def _file(self, commit, name):
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ")
        if hub.accepted_tokens is not None and token not in hub.accepted_tokens:
            reason = "You are not in the authorized list." if token else "Please log in."
            return 403 if token else 401, {"X-Error-Code": "GatedRepo", "X-Error-Message": reason}, b""
        if name in hub.file_statuses:
            return hub.file_statuses[name], {}, b""
        if name not in hub.commits[commit]:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        data = hub.commits[commit][name]
        if self.command == "GET":
            hub.sent.append(name)
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if hub.has_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            first, last = int(asked[1]), int(asked[2] or len(data) - 1)
            return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]
        return 200, headers, data
