#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "bindings/python.h"
#include "mover/mover.h"

namespace gapless {
namespace {

using namespace nb::literals;

constexpr double stopping_grace = 1;  // seconds, with the GIL. The pieces under way take far less.

// Jobs that were dropped before their end. The GIL guards the list, and it outlives the
// interpreter.
auto& orphans = *new std::vector<std::pair<JobPtr, nb::object>>;

// A job that Python ends: a host stage's work on one item.
struct Latch : Job {
  void cancel() override { finish(); }
};

// Ctrl-C can come between the start of a job and Python's noting it, and then nobody else waits.
void stop(const JobPtr& job) {
  job->cancel();
  if (!job->borrows || job->done()) return;
  auto ended = std::make_shared<Wakeup>(0, 0);
  // guard: dropped-job-is-waited-for
  if (!ended->watch(job)) ended->wait(stopping_grace);
}

// Makes sure that a dropped job's objects may go. Returns false if that is not yet known.
bool let_go(Job& job, nb::object& keep) {
  // guard: dropped-job-keeps-memory
  if (!job.fork_guard.inherited() && !job.done()) return false;
  if (job.stranded) keep.release();
  return true;
}

// Copies the bytes of a pinned array on `stream` itself, with no thread and no ring.
Transfer copy_pinned(ContextRef& context, Route route, nb::handle array, Address device,
                     Address stream, nb::object keep, bool timed) {
  const Buffer host(array, PyBUF_C_CONTIGUOUS);
  char* bytes = Alias::resolve(host.view.buf);
  keep = nb::make_tuple(array, keep);
  auto job = std::make_shared<StreamJob>(context.ptr, handle(stream));
  std::size_t size = job->size = host.view.len;
  const Driver& driver = context.ptr->driver;
  job->start(timed, [&] {
    if (route == up)
      driver.check(driver.copy_up(device, bytes, size, handle(stream)), "cuMemcpyHtoDAsync");
    else
      driver.check(driver.copy_down(bytes, device, size, handle(stream)), "cuMemcpyDtoHAsync");
  });
  Transfer transfer(job, keep);
  job->rethrow();
  return transfer;
}

// A mover whose threads and ring are made when a job first needs them. Pinned memory never does.
struct MoverRef {
  MoverRef(ContextPtr context, Team team) : context{std::move(context)}, team_(std::move(team)) {}

  Mover& running() {
    if (!started_) {
      WithoutGil released;
      std::lock_guard lock(starting_);
      if (!mover_) mover_ = Mover::start(context.ptr, team_);
      started_ = true;
    }
    return *mover_;
  }

  ContextRef context;

 private:
  const Team team_;
  std::mutex starting_;
  std::atomic<bool> started_{false};
  std::shared_ptr<Mover> mover_;
};

// Copies once the work queued on `stream` so far has run: pinned memory on the stream `own`, and
// any other through the ring. `device` is first filled from `original`, unless that is 0.
Transfer copy_beside(nb::pointer_and_handle<MoverRef> self, Route route, const OwnedView& host,
                     Address device, Address stream, Address own, std::size_t piece,
                     nb::object keep, bool timed, Address original) {
  ContextRef& context = self.p->context;
  if (!context.ptr) throw std::invalid_argument("this mover has no device");
  if (original) context.ptr->copy(device, original, host.view.size(), handle(stream));
  auto gate = std::make_shared<Event>(context.ptr, handle(stream));
  char* bytes = host.view.packed();
  if (!bytes || !context.ptr->is_pinned(Alias::resolve(bytes), host.view.size())) {
    keep = nb::make_tuple(self.h, host.owner, keep);
    return {self.p->running().submit({route, host.view, {}, device, gate, piece}), keep};
  }
  // guard: direct-copy-waits-for-gate
  gate->order_before(handle(own));
  Transfer transfer = copy_pinned(context, route, host.owner, device, own, keep, timed);
  transfer.job->borrows = true;
  return transfer;
}

// Stands for a copy that the driver has made by now, in a trace.
Transfer ended(double started, std::size_t size) {
  auto job = std::make_shared<Job>();
  job->started = started, job->size = size;
  job->finish();
  return {job, nb::none()};
}

Transfer hold(ContextRef& context, Address stream, nb::object keep) {
  Transfer::sweep();  // holds are often dropped at once
  auto job = std::make_shared<StreamJob>(context.ptr, handle(stream));
  job->start(false, [] {});
  return {job, keep};
}

std::optional<EventRef> end_of(Transfer& self) {
  auto* job = dynamic_cast<StreamJob*>(self.job.get());
  return job && job->end ? std::optional(EventRef{job->end}) : std::nullopt;
}

void bind_mover(nb::module_& module) {
  nb::class_<MoverRef>(module, "Mover")
      .def(
          "__init__",
          [](MoverRef* self, ContextRef* context, int threads, int slots, std::size_t slot_size,
             double spin, std::vector<int> cpus) {
            Team team{threads, slots, slot_size, spin, std::move(cpus)};
            new (self) MoverRef(context ? context->ptr : nullptr, std::move(team));
          },
          "context"_a.none(), "threads"_a, "slots"_a, "slot_size"_a, "spin"_a, "cpus"_a)
      .def("move", copy_beside, "route"_a, "host"_a, "device"_a, "stream"_a, "own"_a, "piece"_a,
           "keep"_a.none(), "timed"_a, "original"_a)
      .def("copy", [](nb::pointer_and_handle<MoverRef> self, const OwnedView& target,
                      const OwnedView& source, std::size_t piece) {
        nb::object keep = nb::make_tuple(self.h, target.owner, source.owner);
        Move move{across, source.view, target.view, 0, nullptr, piece};
        return Transfer(self.p->running().submit(std::move(move)), keep);
      });
}

}  // namespace

Transfer::Transfer(JobPtr job, nb::object keep) : job(std::move(job)), keep_(std::move(keep)) {}

Transfer::~Transfer() {
  if (!job) return;
  if (!job->fork_guard.inherited()) stop(job);
  if (!let_go(*job, keep_)) orphans.emplace_back(std::move(job), std::move(keep_));
}

std::size_t Transfer::sweep() {
  // Letting go of an object may drop other transfers, which come to the list meanwhile.
  for (auto& [job, keep] : std::exchange(orphans, {}))
    if (!let_go(*job, keep)) orphans.emplace_back(std::move(job), std::move(keep));
  return orphans.size();
}

void bind_transfers(nb::module_& module) {
  nb::enum_<Route>(module, "Route").value("UP", up).value("DOWN", down);

  nb::class_<Transfer>(module, "Transfer")
      .def_static("latch", [] { return Transfer(std::make_shared<Latch>(), nb::none()); })
      .def_static("direct", copy_pinned, "context"_a, "route"_a, "array"_a, "device"_a, "stream"_a,
                  "keep"_a.none(), "timed"_a)
      .def_static("ended", ended, "started"_a, "nbytes"_a)
      .def_static("hold", hold, "context"_a, "stream"_a, "keep"_a.none())
      .def_static("sweep", Transfer::sweep)
      .def("done", [](Transfer& self) { return self.job->done(); })
      .def("check", [](Transfer& self) { self.job->rethrow(); })
      .def("cancel", [](Transfer& self) { self.job->cancel(); })
      .def("open", [](Transfer& self) { dynamic_cast<Latch&>(*self.job).finish(); })
      .def_prop_ro("failed", [](Transfer& self) { return self.job->failed(); })
      .def_prop_ro("nbytes", [](Transfer& self) { return self.job->size; })
      .def_prop_ro("finished", [](Transfer& self) { return self.job->finished; })
      .def_prop_ro("end", end_of);

  nb::class_<WakeupRef>(module, "Wakeup")
      .def("__init__",
           [](WakeupRef* self, double spin, double device_spin) {
             new (self) WakeupRef{std::make_shared<Wakeup>(spin, device_spin)};
           })
      .def("wake", [](WakeupRef& self) { self.ptr->wake(); })
      .def("watch",
           [](WakeupRef& self, Transfer& transfer) { return self.ptr->watch(transfer.job); })
      .def("watch_all",
           [](WakeupRef& self, nb::list transfers) {
             for (nb::handle one : transfers)
               if (!self.ptr->watch(nb::cast<Transfer&>(one).job)) return false;
             return true;
           })
      .def(
          "wait", [](WakeupRef& self, double timeout) { return self.ptr->wait(timeout); }, NoGil());

  bind_mover(module);
}

}  // namespace gapless
