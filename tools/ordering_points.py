"""Every wait, gate and snapshot that orders the line, and the edit that disables it."""

from typing import NamedTuple


class Point(NamedTuple):
    name: str
    path: str
    text: str
    """Occurs once in the file."""
    disabled: str
    tests: tuple[str, ...]
    """Arguments of pytest: a few tests, of which one must fail without this point."""


def _in(path: str, *rows: tuple[str, str, str, tuple[str, ...]]) -> list[Point]:
    return [Point(name, path, *rest) for name, *rest in rows]


def _tests(file: str):
    return lambda words: (f"tests/{file}.py", "-k", f"({words}) and not cuda")


card, waits = _tests("engine/test_streams_on_a_card"), _tests("engine/test_waits")
stream, map_ = _tests("api/test_stream"), _tests("api/test_map")
sim = _tests("devices/test_sim")
schedules = _tests("proof/test_schedules")("any_schedule and not slow")
protocol = _tests("persistent/test_protocol")("thread_sanitizer")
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
        ("a borrowed result is copied", "            block = self._copy(block)\n", "",
         card("another_allocator")),
        ("a borrowed result is held", "self._hold(item, leaf)\n        return block",
         "return block", card("another_allocator")),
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
        "native/mailbox/mailbox.cpp",
        ("the host acquires an answer", "__atomic_load_n(at, __ATOMIC_ACQUIRE)",
         "__atomic_load_n(at, __ATOMIC_RELAXED)", protocol),
        ("the host releases a request", "word, __ATOMIC_RELEASE)", "word, __ATOMIC_RELAXED)",
         protocol),
    ),
    *_in(
        "native/mailbox/stand_in.cpp",
        ("the resident acquires a request", "__atomic_load_n(at, __ATOMIC_ACQUIRE)",
         "__atomic_load_n(at, __ATOMIC_RELAXED)", protocol),
        ("the resident releases an answer", "word, __ATOMIC_RELEASE)", "word, __ATOMIC_RELAXED)",
         protocol),
    ),
]
# fmt: on
