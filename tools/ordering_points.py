"""Every wait, gate and snapshot of the line and the mailbox, and the edit that disables it."""

from typing import NamedTuple

_PROTOCOL = "persistent/test_protocol"
# Many a mutant of the mailbox hangs, and then again as its test cleans up.
_IMPATIENT = ("--timeout=10", "--timeout-method=thread")


class Point(NamedTuple):
    name: str
    path: str
    text: str
    """Occurs once in the file."""
    disabled: str
    tests: tuple[str, ...]
    """Arguments of pytest: a few tests, of which one must fail without this point."""

    @property
    def needs_build(self) -> bool:
        # The protocol's tests compile what they run.
        return not self.path.endswith(".py") and _PROTOCOL not in self.tests[0]


def _in(path: str, *rows: tuple[str, str, str, tuple[str, ...]]) -> list[Point]:
    return [Point(name, path, *rest) for name, *rest in rows]


def _tests(file: str, *options: str, never: str = "cuda"):
    return lambda words: (f"tests/{file}.py", "-k", f"({words}) and not ({never})", *options)


card, waits = _tests("engine/test_streams_on_a_card"), _tests("engine/test_waits")
stream, map_ = _tests("api/test_stream"), _tests("api/test_map")
torch, numba, jax = (_tests(f"engine/test_{name}_on_a_card") for name in ("torch", "numba", "jax"))
sim = _tests("devices/test_sim")
schedules = _tests("proof/test_schedules")("any_schedule and not slow")
stand_in, one_block, two_blocks = map(_tests(_PROTOCOL), ("tagged", "one_block", "two_blocks"))
requests = _tests("persistent/test_requests", *_IMPATIENT, never="cuda or compiled")
residence = _tests("persistent/test_residence", *_IMPATIENT, never="cuda or compiled")
emulated = _tests(
    "persistent/emulated/test_on_a_card", "--confcutdir=tests/persistent/emulated", *_IMPATIENT
)
_IDLE = "self._context.record(self.device._streams[_UP].handle)"

# fmt: off
POINTS = [
    *_in(
        "src/gapless/_engine/gpu_link.py",
        ("a new stream waits for the old", "self._order(self.stream, stream)", "pass",
         card("state_that_fn_carries")),
        ("a small upload is staged", "host if item.owned else self.device.stage(host)", "host",
         waits("changed_after_its_upload")),
        ("an upload waits for its block", "allocated, address = self._context.record(self.stream)",
         f"allocated, address = {_IDLE}", card("fn_may_refill")),
        ("fn waits for the mover", "through.\n            item.needs.append(transfer)",
         "through.\n            pass", card("fn_may_refill")),
        ("kernels wait for a direct upload", "carried.filled.block(self.stream)", "pass",
         card("fn_may_refill")),
        ("a reader's device array is copied",
         "copy = leaf.copy() if leaves.is_cupy(leaf) else leaf.clone()", "copy = leaf",
         card("a_source_may_refill")),
        ("a reader's device array is held", "self._hold(item, leaf)\n        return copy",
         "return copy", card("a_source_may_refill")),
        ("a block of another stream is copied", "order is None and item.stream == self.stream",
         "order is None", card("prefetched")),
        ("a block of another stream is held", "self._hold(item, block)", "pass",
         card("prefetched")),
        ("the side stream waits before fn", "self._order(stream, side)", "pass", card("legacy")),
        ("the stream waits for the side stream", "self._order(side, stream)", "pass",
         card("legacy")),
        ("the side stream waits for gl.empty",
         "self._for_either_stream(super().empty(shape, dtype))",
         "super().empty(shape, dtype)", card("legacy")),
        ("the side stream waits for whole arrays", "self._for_either_stream(super().put(value))",
         "super().put(value)", card("legacy")),
        ("a borrowed result is copied", "copy = self._copy(block)\n        self._hold(item, (",
         "copy = block\n        self._hold(item, (",
         card("another_allocator")),
        ("a borrowed result is held", "self._hold(item, (leaf, block))", "pass",
         card("another_allocator")),
        ("other threads wait for the caller's stream", "self._order(stream, LEGACY_STREAM)", "pass",
         torch("other_threads_see")),
        ("a large result is copied", "block = self._copy(result)", "block = result",
         card("fn_may_refill")),
        ("a download waits for fn", "computed, address = self._context.record(self.stream)",
         f"computed, address = {_IDLE}", card("fn_may_refill")),
        ("after waits for a large download",
         "item.needs.append(transfer)\n\n    def _download_in_stream",
         "\n    def _download_in_stream", card("fn_may_refill")),
        ("after waits for a small download", "item.needs.append(transfer)\n\n    def _download(",
         "\n    def _download(", card("fn_may_refill")),
    ),
    *_in(
        "src/gapless/_engine/link.py",
        ("a slight item is copied", "if is_slight(value := item.value):",
         "if is_slight(value := item.value):\n            return\n        if False:",
         stream("refill_one_array")),
        ("an item is staged", "return self.device.stage(array)", "return array",
         stream("refill_one_array")),
        ("a large array is duplicated", "return self.device.stage(leaf)", "return leaf",
         stream("refill_one_array")),
        ("a small array is duplicated", 'return leaf.copy(order="K")', "return leaf",
         stream("refill_one_array")),
        ("fn on the CPU gets a copy", "if item.owned and isinstance(host, np.ndarray):",
         "if isinstance(host, np.ndarray):", stream("never_changes")),
        ("fn on the CPU waits for its copy", "item.needs.append(transfer)", "pass",
         waits("fn_starts_only")),
        ("a result that stays is copied", "return Carried(self._copy(block))",
         "return Carried(block)", card("stays_on_the_card")),
        ("put waits", "self.upload(item)\n        waiting.finish(",
         "self.upload(item)\n        (lambda *_: None)(", waits("fn_starts_only")),
        ("get waits", "self.fetch(item, result)\n        waiting.finish(",
         "self.fetch(item, result)\n        (lambda *_: None)(", schedules),
        ("one chunk's download is waited for", "layout, array)\n        waiting.finish(",
         "layout, array)\n        (lambda *_: None)(", schedules),
    ),
    *_in(
        "src/gapless/_engine/line.py",
        ("the framework's choice waits for before",
         "if not self.intake.bell.watch_all(item.needs):",
         "if False:", waits("framework_is_chosen")),
        ("an upload waits for before", "ready((item := arrived[0]).needs)", "(item := arrived[0])",
         schedules),
        ("fn waits for its item", "self.intake.bell.watch_all((item := uploading[0]).needs)",
         "(item := uploading[0])", waits("fn_starts_only")),
        ("a result waits for its stages", "bell.watch_all((item := self._launched[0]).needs)",
         "(item := self._launched[0])", schedules),
        ("a credit waits for the upload", "if not bell.watch(transfer):", "if False:",
         waits("keeps_its_credit")),
        ("after's result is copied", "self._link.duplicate(self._settings.after(",
         "(self._settings.after(", stream("refill_one_array")),
        ("closing stops the transfers", "waiting.cancel(", "list(", waits("nothing_writes")),
        ("closing waits for the writer", "closing.join(", "(lambda *_: None)(",
         waits("writer_has_ended")),
    ),
    *_in(
        "src/gapless/_engine/intake.py",
        ("the reader waits for a credit", "if not self.drops and self.credits.free <= 0:",
         "if not self.drops and self.credits.free <= -8:", stream("at_most_depth")),
        ("the source's item is copied", "self._link.snapshot(item)\n        else:",
         "pass\n        else:", stream("refill_one_array")),
        ("the source's item is copied for before", "self._link.duplicate(item.value)",
         "item.value", schedules),
        ("before's result is copied", "next item.\n        self._link.snapshot(item)", "next item.",
         stream("refill_one_array")),
    ),
    *_in(
        "src/gapless/_engine/stage.py",
        ("a stage on the calling thread waits", "waiting.settle(item.needs)", "pass", schedules),
        ("a worker waits", "waiting.settle(needs, bell)", "pass", schedules),
    ),
    *_in(
        "src/gapless/_frameworks/leaves.py",
        ("a copy on the reader's stream is waited for",
         'sys.modules["cupy"].cuda.get_current_stream().synchronize()', "pass",
         card("a_source_may_refill")),
        ("a reader's copy of a tensor is waited for",
         'sys.modules["torch"].cuda.current_stream(leaf.device).synchronize()', "pass",
         torch("a_source_may_refill")),
        ("a reader's copy of Numba's array is waited for", "cuda.default_stream().synchronize()",
         "pass", numba("a_source_may_refill")),
    ),
    *_in(
        "src/gapless/_frameworks/torch.py",
        ("PyTorch waits for a foreign array", "self._context.record(theirs).block(ours)", "pass",
         torch("result_of_cupys")),
    ),
    *_in(
        "src/gapless/_frameworks/jax.py",
        ("JAX gets a copy", "jax.numpy.copy(jax.dlpack", "(jax.dlpack", jax("not_reused")),
        ("a block waits for JAX's copy", "cupy.from_dlpack(array)\n        return array",
         "return array", jax("not_reused")),
    ),
    *_in(
        "src/gapless/_devices/gpu.py",
        ("a direct copy waits for its gate", "gate.block(stream)", "pass", card("fn_may_refill")),
    ),
    *_in(
        "src/gapless/_devices/device.py",
        ("a host copy is waited for", "waiting.finish(transfer)", "pass", schedules),
    ),
    *_in(
        "src/gapless/_devices/waiting.py",
        ("an interrupted wait cancels", "        cancel(transfers)\n", "",
         waits("interrupted_wait")),
        ("cancelling waits", "transfer.cancel()\n    settle(transfers)", "transfer.cancel()",
         waits("nothing_writes")),
    ),
    *_in(
        "src/gapless/_arrays/source.py",
        ("a sliceable's chunk is copied", "if private or not self.operand.stable else",
         "if private else", map_("sliceable_may_refill")),
        ("before's chunk is copied", "if private or not self.operand.stable else",
         "if not self.operand.stable else", schedules),
        ("a halo is saved before it is overwritten", "whole[self._index([halo])].copy()",
         "whole[self._index([halo])]", schedules),
    ),
    *_in(
        "src/gapless/_arrays/fold.py",
        ("a part of a total is copied", "self._link.private(", "(", schedules),
    ),
    *_in(
        "native/mover/mover.cpp",
        ("a job starts behind its gate", "!move.gate || move.gate->done();", "true;",
         sim("closed_gate")),
        ("the keeper opens only open gates", "if (!task->move.gate->done()) return false;", "",
         card("fn_may_refill")),
        ("a slot waits for its copy", "slot.copied->synchronize();", "", card("fn_may_refill")),
        ("a slot's event follows its copy", "slot.copied->record(stream);", "",
         card("fn_may_refill")),
        ("a job ends with its last piece", "--task.out || task.taken < task.size",
         "--task.out, false", schedules),
        ("a cancelled job waits for its pieces", "if (!task.out) task.finish();", "task.finish();",
         waits("cancelled_job")),
        ("a failed piece drains its stream", "!drain(*context_, streams_[route]->handle())",
         "false", _tests("proof/test_faults")("any_driver_call and map_arrays")),
    ),
    *_in(
        "native/mover/job.cpp",
        ("a direct copy ends with its event", "if (end->done()) finish();", "finish();",
         sim("stays_busy or dropped_transfer")),
        ("a failed direct copy drains its stream", "!drain(*context_, stream_)", "false",
         waits("event_cannot_be_made")),
    ),
    *_in(
        "native/driver/context.cpp",
        ("a stream waits for an event", "context_->driver.stream_wait(stream, handle_, 0)", "0",
         card("fn_may_refill")),
        ("pinned memory is not sent without an event",
         "range_at(reinterpret_cast<Address>(start)).type", "false",
         waits("changed_after_its_upload")),
        ("shared pages are not sent without an event", "shares_pages_ || ", "",
         waits("changed_after_its_upload")),
    ),
    *_in(
        "native/bindings/driver.cpp",
        ("a download to pageable memory is waited for",
         "does.\n             self.ptr->synchronize(handle(stream));", "does.", card("one_chunk")),
    ),
    *_in(
        "native/bindings/transfers.cpp",
        ("a dropped job keeps its memory", "!job.birth.inherited() && !job.done()", "false",
         sim("dropped_transfer")),
    ),
    *_in(
        "src/gapless/_persistent/kernel.py",
        ("a step's thread does not wait for itself",
         "threading.get_ident() == threading.main_thread().ident", "True",
         residence("dropped_by_its_own")),
    ),
    *_in(
        "src/gapless/_persistent/residence.py",
        ("kernels move in one at a time", "with _moving, Bars(", "with Bars(",
         emulated("one_at_a_time")),
        ("others leave before a load", "_dismiss(others)\n            self._occupy", "self._occupy",
         emulated("steps_aside")),
        ("others stay away during a load",
         "Bars(others := _kernels() if self.seat.exclusive else [])",
         "contextlib.nullcontext(others := _kernels())", emulated("must_stay_aside")),
        ("others stay away for a first launch", "self._copy([])", "pass", emulated("first_launch")),
        ("others leave before an unload", "_dismiss(others)\n        for seat", "for seat",
         emulated("steps_aside")),
        ("others stay away during an unload", "Bars(others := _kernels()):",
         "contextlib.nullcontext(others := _kernels()):", emulated("must_stay_aside")),
        ("what is got is copied", "field.view(window, 0).copy()", "field.view(window, 0)",
         requests("was_got")),
        ("set and get take turns", "with self._copying:", "if True:", residence("not_disturbed")),
        ("a signal handler may not set", "if self._lent:", "if False:",
         residence("signal_handler")),
        ("a set waits for an interrupted one", "self.mailbox.settle()", "pass",
         residence("was_interrupted")),
        ("closing waits for the answers", "self.mailbox.drain(math.inf)", "pass",
         residence("closing_answers")),
        ("closing waits for a get", "with self._copying, _moving:", "with _moving:",
         residence("not_disturbed")),
        ("closing waits for the resident", "not self._see_off(math.inf)", "False",
         emulated("closing_frees")),
        ("a resident that was seen off stays away", "Bars([self.mailbox])", "Bars([])",
         emulated("late_wait")),
        ("the exit waits for the resident", "residence._see_off(_EXIT_PATIENCE)", "pass",
         residence("kernel_resident")),
    ),
    *_in(
        "src/gapless/_persistent/card.py",
        ("frees wait for the kernel", "Pages.defer_frees()", "pass",
         emulated("pinned_memory")),
    ),
    *_in(
        "native/bindings/caller.cpp",
        ("a call waits for its answer", "claim.take(outputs.data());", "", requests("plain_loops")),
        ("a ticket waits for its answer", "[&] { return answered(); }, limit",
         "[&] { return true; }, limit", requests("late_result")),
        ("submit launches the resident", "ticket->summon();", "", requests("nobody_waits")),
        ("polling launches the resident", "tend(true);", "", residence("left_behind")),
    ),
    *_in(
        "native/bindings/mailbox.cpp",
        ("set and get wait for their copy", "Claim(self, Verb::copy, nullptr).take(nullptr);",
         "Claim claim(self, Verb::copy, nullptr);", requests("set_applies")),
    ),
    *_in(
        "native/mailbox/waiting.h",
        ("a wait launches the resident", "mailbox.tend(waited >=",
         "if (dismissing) mailbox.tend(waited >=", residence("published_as")),
    ),
    *_in(
        "native/mailbox/mailbox.cpp",
        ("the host acquires an answer", "__atomic_load_n(at, __ATOMIC_ACQUIRE)",
         "__atomic_load_n(at, __ATOMIC_RELAXED)", stand_in),
        ("the host releases a request", "word, __ATOMIC_RELEASE)", "word, __ATOMIC_RELAXED)",
         stand_in),
        ("an answer waits for its first word", "if (!bears(acquire(slot), sequence)) return false;",
         "", two_blocks),
        ("an answer waits for all its words", "return bears(differences, 0);", "return true;",
         one_block),
        ("a request waits for a free slot",
         "if (posted_ - answered_ >= depth_) return std::nullopt;", "", requests("depth_are_open")),
        ("one thread posts", "inputs) {\n  std::lock_guard lock(mutex_);", "inputs) {", stand_in),
        ("an unread answer is copied from its slot",
         "if (auto earlier = unread(posted_)) shelve(*earlier);", "", requests("more_tickets")),
        ("closing copies the unread answers", "sequence && *sequence < answered_", "false",
         residence("closing_answers")),
        ("closing turns requests away", "closed_ = true;", "", residence("begins_to_close")),
        ("one thread launches", "if (!launching) return;", "", stand_in),
        ("a launch starts at the door's cursor", "      launch(cursor);", "launch(posted_ - 1);",
         residence("published_as")),
        ("a dismissal waits for the kernel's end", "!resident_ || resident_->idle()", "true",
         emulated("closing_frees")),
        ("a dismissal outlasts an earlier failure", "if (!dismissing) check_usable();",
         "check_usable();", emulated("spoiled_in_mid_step")),
    ),
    *_in(
        "native/mailbox/kernel.cpp",
        ("frees wait again after a launch", "Pages::defer_frees();", "", emulated("pinned_memory")),
        ("blocks are launched together", "blocks_ > 1", "false", emulated("closing_frees")),
    ),
    *_in(
        "native/mailbox/stand_in.cpp",
        ("the resident acquires a request", "__atomic_load_n(at, __ATOMIC_ACQUIRE)",
         "__atomic_load_n(at, __ATOMIC_RELAXED)", stand_in),
        ("the resident releases an answer", "word, __ATOMIC_RELEASE)", "word, __ATOMIC_RELAXED)",
         stand_in),
    ),
    *_in(
        "src/gapless/_persistent/protocol.h",
        ("the resident steps aside", "team.now() >= deadline", "false", residence("published_as")),
        ("one thread decides to leave", "team.rank() == 0 && may_leave", "may_leave", one_block),
        ("a visit looks before it leaves", "may_leave = sequence != visit.cursor",
         "may_leave = true", residence("published_as")),
        ("a request waits for all its words", "if (!whole(got, sequence)) return backlog = false;",
         "", one_block),
        ("words fetched ahead are checked", " && whole(got, sequence)))", "))", one_block),
        ("the front waits for all its threads", "team.front_agrees(arrived)", "arrived", one_block),
        ("the front reads the desk before the next look", "team.rest();", "", one_block),
        ("the blocks wait for the front", "team.follow_front();", "", two_blocks),
        ("a large request is acquired", "team.acquire(slot + at)", "team.load(slot + at)",
         two_blocks),
        ("the list of copies is fenced", "team.fence();", ";", one_block),
        ("the step waits for a large request", "true);\n    team.sync();", "true);", two_blocks),
        ("the answer waits for the step", "team.sync();\n      answer(", "answer(", one_block),
        ("a large answer waits for its body", "false);\n      team.sync();", "false);", two_blocks),
        ("a large answer is released", "team.release(slot + at,", "team.store(slot + at,",
         two_blocks),
        ("the door's cursor comes before its visit", "team.release(&door->visit",
         "team.store(&door->visit", one_block),
    ),
    *_in(
        "src/gapless/_persistent/grid.cuh",
        ("a block gathers before it arrives", "__syncthreads();\n  if (GAPLESS_BLOCKS == 1)",
         "if (GAPLESS_BLOCKS == 1)", two_blocks),
        ("a block's arrival is released", "atom.add.release", "atom.add.relaxed", two_blocks),
        ("the others' arrival is acquired", "ld.acquire.gpu", "ld.relaxed.gpu", two_blocks),
        ("a block waits for the others", "!((before ^ seen) & top)", "false", two_blocks),
        ("a block waits for its first thread", "  }\n  __syncthreads();", "  }", two_blocks),
    ),
]
# fmt: on
