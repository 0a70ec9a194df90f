"""Has grammars' masks worked out between steps and off the engine's lock, so that a slow one holds up nobody else.

A step waits a moment for the masks of the requests that have been quick. A request whose masks are not ready is
stalled: it sits out steps until they are. Its answer stays the same, since a mask depends only on the tokens before it.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import dataclass

from treadle.decoding.masks import MaskNeed
from treadle.engine.mask_threads import MaskAccount, MaskJob, MaskThreads
from treadle.engine.speculation.drafter import Drafts
from treadle.tasks.task import Task

_SECONDS_TO_WAIT = 0.025
# What a mask may take without counting against its request. An ordinary one takes under a twentieth of this.
_FREE_SECONDS = 0.01
_FREE_SECONDS_PER_TOKEN = _FREE_SECONDS / 50_000


@dataclass
class _State:
    """Where the masks of one task stand."""

    account: MaskAccount
    # Whether its sequences have changed since their masks were last asked for. The first comes with the grammar.
    has_advanced: bool = False
    job: MaskJob | None = None


class Masks:
    """The masks of one engine. Only `wait_for` is called without the engine's lock."""

    def __init__(self, vocab_size: int, max_seconds: float) -> None:
        # Set when a job ends. The engine also sets it when a request arrives, resumes or ends, or gets an image.
        self.changed = threading.Event()
        self._free_seconds = max(_FREE_SECONDS, vocab_size * _FREE_SECONDS_PER_TOKEN)
        self._max_seconds = max_seconds
        self._states: dict[Task, _State] = {}
        self._threads = MaskThreads()
        self._process_id = os.getpid()

    def __bool__(self) -> bool:
        """Whether any unfinished request has a grammar."""
        return bool(self._states)

    @property
    def is_anyone_stalled(self) -> bool:
        return any(task.is_stalled and not task.paused for task in self._states)

    def add(self, task: Task) -> None:
        if task.request.rules.grammar:
            self._states[task] = _State(MaskAccount(self._free_seconds, self._max_seconds))

    def note_advance(self, task: Task) -> None:
        if state := self._states.get(task):
            state.has_advanced = True

    def remove(self, task: Task) -> None:
        state = self._states.pop(task, None)
        if state and state.job:
            state.job.cancel()
        # Its caller may keep the task for long, and matchers are large.
        task.guides = []

    def announce_change(self) -> None:
        self.changed.set()

    def begin_step(self) -> None:
        self._restart_after_fork()
        self.changed.clear()

    def start_next(self) -> list[MaskJob]:
        """Starts on the masks for each sequence's next token. Returns the jobs that are worth waiting for."""
        jobs = []
        for task, state in self._states.items():
            if state.job and state.job.is_cancelled and state.job.done.done():
                state.job = None
            # A job for drafts that came too late may still be using the matchers.
            if state.has_advanced and not state.job:
                needs = [need for sequence in task.live for need in task.mask_needs(sequence, ())]
                for guide in task.guides:
                    guide.keep_only([need.generated for need in needs if need.guide is guide])
                job = self._start(state, needs)
                state.has_advanced = False
                if job and not state.account.is_slow:
                    jobs.append(job)
        return jobs

    def wait_for(self, jobs: list[MaskJob]) -> None:
        wait([job.done for job in jobs], _SECONDS_TO_WAIT)

    def collect(self) -> list[tuple[Task, str]]:
        """Stalls the tasks whose masks are not ready. Returns those whose grammars have failed, with the causes."""
        failures = []
        for task, state in self._states.items():
            job = state.job
            if job and job.done.done() and not job.is_cancelled:
                state.job = None
                if cause := job.done.result():
                    failures.append((task, cause))
            task.is_stalled = state.has_advanced or bool(state.job and not state.job.is_cancelled)
        return failures

    def start_for_drafts(self, drafts: Drafts) -> list[MaskJob]:
        """A request whose masks are slow gets no drafts, which would only need more of them."""
        jobs = []
        for task, state in self._states.items():
            if not (state.job or state.account.is_slow):
                needs = [
                    need
                    for sequence in task.live
                    for length in range(1, len(drafts.get(sequence, ())) + 1)
                    for need in task.mask_needs(sequence, drafts[sequence][:length])
                ]
                if job := self._start(state, needs):
                    jobs.append(job)
        return jobs

    def drop_unprepared(self, drafts: Drafts) -> None:
        """A draft never stalls or fails a request. It is dropped if its masks are not ready."""
        for task, state in self._states.items():
            if state.job and not task.is_stalled:
                state.job.cancel()
            for sequence in task.live:
                guesses = drafts.get(sequence, [])
                for length in range(1, len(guesses) + 1):
                    if not all(need.is_met for need in task.mask_needs(sequence, guesses[:length])):
                        drafts[sequence] = guesses[: length - 1]
                        break

    def _start(self, state: _State, needs: Iterable[MaskNeed]) -> MaskJob | None:
        unmet = deque(need for need in needs if not need.is_met)
        if not unmet:
            return None
        job = MaskJob(unmet, state.account)
        job.done.add_done_callback(lambda _: self.announce_change())
        self._threads.submit(job)
        state.job = job
        return job

    def _restart_after_fork(self) -> None:
        """A child has none of its parent's threads."""
        if self._process_id != os.getpid():
            self._process_id = os.getpid()
            self.changed = threading.Event()
            self._threads = MaskThreads()
            for state in self._states.values():
                state.has_advanced, state.job = True, None
