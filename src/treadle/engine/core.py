"""Takes requests, and runs steps: draft, schedule, forward, record."""

import logging
import threading
import time
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING

from treadle.config import DiskCacheConfig, EngineArgs, SchedulerConfig
from treadle.decoding.rows import RowResult
from treadle.decoding.rules import ModelTraits
from treadle.engine.adapter_slots import AdapterSlots
from treadle.engine.batch import Batch
from treadle.engine.handle import GenerationHandle
from treadle.engine.image_feed import ImageFeed
from treadle.engine.masks import Masks
from treadle.engine.observer import EngineStats, Observer
from treadle.engine.pacer import Pacer
from treadle.engine.pooling_batch import new_batch
from treadle.engine.roster import Roster
from treadle.engine.scheduler import Scheduler, SchedulerOutput
from treadle.engine.speculation.budget import DraftBudget
from treadle.engine.speculation.drafter import Drafter, Drafts, draft_candidates
from treadle.engine.speculation.estimates import StepCost
from treadle.errors import EngineStateError
from treadle.executor.adapters import Adapter
from treadle.executor.infer_engine import InferEngine
from treadle.executor.sight import Sight
from treadle.forks import hold_across_forks
from treadle.outputs import FinishReason, GenerationStatus
from treadle.request import Request
from treadle.sequence import Sequence
from treadle.tasks import start_task
from treadle.tasks.task import Task
from treadle.text.detokenizer import Vocabulary

if TYPE_CHECKING:
    from treadle.engine.disk_cache import DiskCache

logger = logging.getLogger("treadle")

CACHE_FULL = "the request outgrew the whole KV cache"
# A step that can only wait for masks or images returns after this long, so that its caller can see to other things.
_SECONDS_STALLED = 0.1


class EngineCore:
    """The scheduler and the model, behind `submit` and `step`. Any thread may call it.

    `lock` guards the tasks and the cache's accounts. It is not held while the model runs, so a caller that submits,
    reads or cancels never waits for a step. `lifecycle.py` and `sleep.py` have what is done between steps.
    """

    def __init__(
        self,
        executor: InferEngine,
        model: ModelTraits,
        vocabulary: Vocabulary,
        config: SchedulerConfig,
        drafter: Drafter | None = None,
        max_grammar_mask_seconds: float = EngineArgs.max_grammar_mask_seconds,
        disk_config: DiskCacheConfig | None = None,
        sight: Sight | None = None,
        max_loras: int = 0,
    ) -> None:
        self.executor = executor
        self.drafter = drafter
        self.stats = EngineStats()
        self.is_closed = False
        self.observer: Observer | None = None
        # Tells the thread that steps the engine, if there is one, that it may have work.
        self.wake: Callable[[], None] = lambda: None
        self.lock = threading.RLock()
        # Held for a whole step, and taken before `lock`.
        self.step_lock = threading.RLock()
        disk: DiskCache | None = None
        if disk_config and executor.plan.cache.holds_values:
            from treadle.engine import disk_cache

            disk = disk_cache.DiskCache(disk_config, executor, self.stats, self.step_lock, self.lock)
        hold_across_forks(self, self.step_lock, self.lock)
        self.roster = Roster(
            executor=executor,
            model=model,
            config=config,
            masks=Masks(model.vocab_size, max_grammar_mask_seconds),
            adapters=AdapterSlots(max_loras, executor, self.lock, self.stats),
            disk=disk,
            sight=sight,
            lock=self.lock,
            stats=self.stats,
        )

        self._tasks = self.roster.tasks
        self._model = model
        self._vocabulary = vocabulary
        self._config = config
        self._sight = sight
        self._turns = executor.cores.turns
        self._pacer = Pacer()
        self._step_cost = StepCost()
        # The tasks that have advanced or ended since the news was last taken, as an ordered set.
        self._news: dict[Task, None] = {}
        self.forget_cache()

    @property
    def scheduler(self) -> Scheduler[Task]:
        return self.roster.scheduler

    # Requests.

    @property
    def num_unfinished(self) -> int:
        return len(self._tasks)

    def require_open(self) -> None:
        if self.is_closed:
            raise EngineStateError("the engine is closed")

    def submit(self, request: Request) -> GenerationHandle:
        with self.lock:
            self.require_open()
            task = start_task(request, self.scheduler.cache_manager, self._vocabulary)
            self.roster.add(task)
        self.announce_change()
        return GenerationHandle(self, task)

    def find(self, request_id: str) -> GenerationHandle | None:
        """A handle on the unfinished request of this id."""
        task = self._tasks.get(request_id)
        return GenerationHandle(self, task) if task else None

    def cancel(self, request: Request) -> None:
        """Cancels a request without its handle. It does nothing if the request was never submitted, or has ended."""
        handle = self.find(request.request_id)
        if handle and handle.request is request:
            handle.cancel()

    def set_paused(self, task: Task, paused: bool) -> None:
        with self.lock:
            task.paused = paused
        self.announce_change()

    def end(
        self, task: Task, status: GenerationStatus, reason: FinishReason = "abort", cause: str | None = None
    ) -> None:
        """Ends a task early, unless it has ended already.

        Its cache is free at once, even if a step in flight is writing to it: only the next step could use it again.
        """
        with self.lock:
            if task.status is GenerationStatus.RUNNING:
                task.cut_short(reason, cause)
                self._retire(task, status)
        self.announce_change()

    def release_adapter(self, adapter: Adapter) -> None:
        """Frees the adapter's slot in the back end, unless an unfinished request uses the adapter."""
        with self.step_lock:
            if not self.is_closed:
                self.roster.adapters.release(adapter)

    def announce_change(self) -> None:
        """Tells whoever steps the engine that some request may now be able to run."""
        self.roster.masks.announce_change()
        self.wake()

    def _fail(self, task: Task, cause: str) -> None:
        self.end(task, GenerationStatus.STOP, "abort", cause)

    def _retire(self, task: Task, status: GenerationStatus) -> None:
        task.metrics.finished_time = time.time()
        task.metrics.num_generation_tokens = sum(sequence.num_generated for sequence in task.results)
        self.roster.remove(task)
        task.status = status
        if self.drafter:
            self.drafter.note_end(task.request, task.results)
        if self.observer:
            self.observer.request_ended(task)
        self._news[task] = None

    # Stepping.

    def step(self, paced: bool = False) -> list[GenerationHandle] | None:
        """Runs one batch. Returns the requests that may have news, or None if there was nothing to do.

        A paced step is kept short in time, for the sake of callers that are streaming. If all requests are stalled
        on their masks or images, it waits for one, and may return no news.
        """
        while (news := self._step_now(paced)) is None and self._is_anyone_stalled():
            if not self.roster.masks.changed.wait(_SECONDS_STALLED):
                return []
        return news

    def step_for(self, handle: GenerationHandle) -> list[GenerationHandle]:
        """Steps for a caller that blocks until this request has news.

        If the engine is asleep, that caller may be the only one who could wake it, so it gets an error and no wait.
        """
        if (task := self._tasks.get(handle.request_id)) and self.roster.gate.would_wait_in_vain(task):
            self.executor.residence.require_nothing_lost()
            raise EngineStateError("the engine is asleep; call wake_up first")
        news = self.step()
        # Another thread has paused the engine, and has kept the request.
        if news is None and self.roster.gate.is_frozen:
            time.sleep(_SECONDS_STALLED)
        return news or []

    def take_news(self) -> list[GenerationHandle]:
        with self.lock:
            news = [GenerationHandle(self, task) for task in self._news]
            self._news.clear()
        return news

    def finish_writes(self) -> None:
        """Waits until the prefix cache on disk has all that has been computed."""
        with self.step_lock:
            if self.roster.disk:
                self.roster.disk.finish()

    def forget_cache(self) -> None:
        """Empties the cache's accounts. Unfinished tasks compute their tokens again. The caller holds `step_lock`."""
        disk = self.roster.disk
        # A tile's key covers only the encoder's files, so tensors that replaced those go into the model's key.
        replacements = self._sight.replacements if self._sight else ""
        model_key = disk.model_key() + replacements.encode() if disk else None
        with self.lock:
            self.roster.restart(model_key)
            if self.drafter:
                self.drafter.reset()
            # A step may have been interrupted between a task's last token and its end.
            for task in [task for task in self._tasks.values() if not task.live]:
                self._retire(task, GenerationStatus.FINISHED)

    def _is_anyone_stalled(self) -> bool:
        with self.lock:
            return self.roster.is_anyone_stalled

    def _step_now(self, paced: bool) -> list[GenerationHandle] | None:
        roster = self.roster
        with self.step_lock:
            if roster.gate.is_frozen:
                return self.take_news() or None
            try:
                if shares_cores := roster.images is not None or self.executor.cores.is_shared:
                    self._turns.take()
                has_run = self._run_batch_with_disk(roster.disk, paced) if roster.disk else self._run_batch(paced)
                if shares_cores:
                    self._turns.leave()
            except BaseException:
                self._turns.leave()
                self._recover()
                raise
            news = self.take_news()
            return news if has_run or news else None

    def _recover(self) -> None:
        """Forgets the cache, since an interrupted step leaves blocks that claim tokens which it never computed."""
        try:
            # What earlier steps computed is sound, and this is the last chance to save it.
            self.finish_writes()
        finally:
            self.forget_cache()

    # One step.

    def _run_batch_with_disk(self, disk: "DiskCache", paced: bool) -> bool:
        # If someone has changed the executor directly, the next blocks would be saved under the old weights' key.
        if disk.is_stale and not self.is_closed:
            self.forget_cache()
        disk.begin_step()
        has_run = self._run_batch(paced)
        disk.end_step(is_idle=not self._tasks)
        with self.lock:
            return has_run or any(task.is_restoring and not task.paused for task in self.scheduler.running)

    def _run_batch(self, paced: bool) -> bool:
        """Returns False if nothing could be scheduled."""
        roster = self.roster
        masks, adapters = roster.masks, roster.adapters
        if masks or roster.images:
            masks.begin_step()
        if masks:
            self._prepare_masks()
        if adapters:
            adapters.fill(self.scheduler, paced, self._fail)
        drafts = self._draft(self.drafter) if self.drafter else None
        # The masks of drafts are part of what their rows cost.
        start_clock = perf_counter()
        if drafts and masks:
            self._prepare_masks_of(drafts)
        start_time = time.time()
        with self.lock:
            if roster.images:
                self._prepare_images(roster.images)
            schedule = self.scheduler.schedule(self._paced_tokens() if paced else None, drafts)
            self._count_preemptions(schedule)
            if not schedule.groups:
                self._end_outgrown(schedule)
                return False
            batch, result_slices = self._make_batch(schedule)
            inputs = batch.build()
            if adapters:
                inputs.adapter_slots = adapters.slots_of_rows(schedule, inputs)

        rows = batch.run(self.executor, schedule.copies, inputs)

        with self.lock:
            if inputs.tally_attention:
                batch.add_attention(self.executor.attention_received())
            self._record(schedule, [rows[own] for own in result_slices], start_time)
            self._end_outgrown(schedule)
        self._learn_speed(schedule, len(rows), perf_counter() - start_clock)
        return True

    def _prepare_masks(self) -> None:
        with self.lock:
            jobs = self.roster.masks.start_next()
        self.roster.masks.wait_for(jobs)
        with self.lock:
            for task, cause in self.roster.masks.collect():
                self._fail(task, cause)

    def _prepare_images(self, images: ImageFeed) -> None:
        for task, cause in images.take_failures():
            self._fail(task, cause)
        images.prepare(self.scheduler)

    def _prepare_masks_of(self, drafts: Drafts) -> None:
        with self.lock:
            jobs = self.roster.masks.start_for_drafts(drafts)
        self.roster.masks.wait_for(jobs)
        with self.lock:
            self.roster.masks.drop_unprepared(drafts)

    def _draft(self, drafter: Drafter) -> Drafts:
        with self.lock:
            active = self.scheduler.select_active()
            num_rows = sum(task.num_uncomputed for task in active)
            candidates = draft_candidates(active, drafter.max_drafts)
        max_rows = min(self._config.max_num_batched_tokens, num_rows + self.scheduler.cache_manager.max_drafts)
        budget = DraftBudget(self._step_cost, max(1, num_rows), max_rows)
        return drafter.propose(candidates, budget)

    def _paced_tokens(self) -> int:
        anyone_decoding = any(task.live[0].num_generated and not task.paused for task in self.scheduler.running)
        return self._pacer.target_tokens(anyone_decoding)

    def _make_batch(self, schedule: SchedulerOutput[Task]) -> tuple[Batch, list[slice]]:
        """Also returns where each scheduled task's results will be, among those of all logit rows."""
        batch = new_batch(self.executor, self._model)
        result_slices = []
        for task, sequences, starts in schedule.groups:
            first_result = len(batch.logit_rows)
            for sequence, start in zip(sequences, starts, strict=True):
                task.request_rows(sequence, start, batch.num_rows, batch.logit_rows)
                batch.add_sequence(task.request, sequence, start)
            result_slices.append(slice(first_result, len(batch.logit_rows)))
        return batch, result_slices

    def _record(self, schedule: SchedulerOutput[Task], rows_by_task: list[list[RowResult]], start_time: float) -> None:
        now = time.time()
        for (task, sequences, _), rows in zip(schedule.groups, rows_by_task, strict=True):
            # Its caller may have ended it while the model ran.
            if task.status is GenerationStatus.RUNNING:
                task.metrics.first_scheduled_time = task.metrics.first_scheduled_time or start_time
                self._advance(task, sequences, rows, now)
        self.stats.num_steps += 1
        self.stats.num_computed_tokens += schedule.num_tokens
        self.stats.num_block_copies += len(schedule.copies)

    def _advance(self, task: Task, sequences: list[Sequence], rows: list[RowResult], now: float) -> None:
        draft_lengths = [len(sequence.drafts) for sequence in sequences if sequence.drafts]
        # Each sequence that is fully computed gets one token without the help of a draft.
        num_without_drafts = sum(not sequence.num_uncomputed for sequence in sequences) if draft_lengths else 0
        for sequence in sequences:
            sequence.cache.settle()
        self.roster.masks.note_advance(task)
        try:
            num_generated = task.accept_rows(sequences, rows)
        # This runs a request's own parameters through the tokenizer. If that fails, the other requests go on.
        except Exception as error:
            logger.exception("request %s failed", task.request.request_id)
            self._fail(task, f"{type(error).__name__}: {error}")
            return
        if draft_lengths:
            self.stats.num_drafts += len(draft_lengths)
            self.stats.num_draft_tokens += sum(draft_lengths)
            self.stats.num_accepted_tokens += num_generated - num_without_drafts
        if num_generated:
            if self.observer:
                self.observer.tokens_generated(task, num_generated, now)
            task.metrics.first_token_time = task.metrics.first_token_time or now
            task.metrics.last_token_time = now
            self.stats.num_generated_tokens += num_generated
        self._news[task] = None
        if not task.live:
            self._retire(task, GenerationStatus.FINISHED)

    def _count_preemptions(self, schedule: SchedulerOutput[Task]) -> None:
        for task in schedule.preempted:
            task.metrics.num_preemptions += 1
        self.stats.num_preemptions += len(schedule.preempted)

    def _end_outgrown(self, schedule: SchedulerOutput[Task]) -> None:
        task = schedule.outgrown_group
        if task and task.status is GenerationStatus.RUNNING:
            logger.warning("request %s outgrew the whole KV cache and was cut short", task.request.request_id)
            self.end(task, GenerationStatus.IGNORED, "length", CACHE_FULL)

    def _learn_speed(self, schedule: SchedulerOutput[Task], num_logit_rows: int, seconds: float) -> None:
        self._pacer.observe(schedule.num_tokens, schedule.num_prompt_tokens, seconds)
        # A draft's row needs logits, and most of a prompt's rows do not. So only steps in which most rows need them
        # show what a draft costs.
        if self.drafter and num_logit_rows > schedule.num_tokens / 2:
            self._step_cost.observe(schedule.num_tokens, seconds)
