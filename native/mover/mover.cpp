#include "mover/mover.h"

#include <sched.h>
#include <sys/prctl.h>

#include <algorithm>

namespace gapless {
namespace {

// A copy larger than this would only push other data out of the cache.
constexpr std::size_t cacheable = 8 << 20;
constexpr double gate_spin = 40e-6;

void settle_in(const char* name, const std::vector<int>& cpus) {
  go_background(name);
  prctl(PR_SET_TIMERSLACK, 1000);  // the default of 50 µs would triple the shortest naps
  if (cpus.empty()) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
}

template <class Queue, class Task>
bool erase(Queue& queue, const Task& task) {
  auto found = std::find_if(queue.begin(), queue.end(), [&](auto& t) { return t.get() == &task; });
  return found != queue.end() && (queue.erase(found), true);
}

}  // namespace

struct Mover::Task : Job {
  Task(Move move, std::weak_ptr<Mover> mover) : move(std::move(move)), mover(std::move(mover)) {
    size = this->move.host.size(), borrows = true;
  }
  void cancel() override {
    if (fork_guard.inherited() || done()) return;
    if (auto owner = mover.lock()) owner->cancel(*this);
  }

  const Move move;
  const std::weak_ptr<Mover> mover;
  // Under the mover's lock: bytes handed out, and pieces that have not come back.
  std::size_t taken = 0, out = 0;
};

struct Mover::Piece {
  TaskPtr task;
  std::size_t offset, size;
};

struct Mover::Slot {
  char* bytes;
  EventPtr copied;
  std::optional<Piece> piece;  // in flight
};

class Mover::Worker {
 public:
  Worker(Mover& mover, int index)
      : mover_(mover), context_(mover.context_), turn_(index % 2 ? up : down) {
    const Team& team = mover.team_;
    if (context_)
      for (auto& stream : streams_) stream = std::make_unique<Stream>(context_);
    for (int i = 0; i < team.slots; ++i) {
      char* bytes = mover.ring_->data() + (index * team.slots + i) * team.slot_size;
      auto event = context_ ? std::make_shared<Event>(context_, streams_[up]->handle()) : nullptr;
      slots_.push_back({bytes, event, std::nullopt});
    }
  }

  void run() {
    settle_in("gapless-mover", mover_.team_.cpus);
    std::optional<Context::Scope> scope;
    try {
      if (context_) scope.emplace(*context_);
    } catch (const DriverFailure&) {
      // Each piece tries again, and fails its job.
    }
    for (std::size_t i = 0;; i = (i + 1) % slots_.size()) {
      Slot& slot = slots_[i];
      if (slot.piece) attempt(slot, &Worker::land);
      // `fn` waits for a job's last piece, whose slot has its turn only after further gathering.
      for (Slot& other : slots_)
        if (other.piece) attempt(other, &Worker::has_gone_up);
      // Taking turns keeps both directions of the link fed. With an odd number of slots each slot
      // takes turns too, which measures half again as fast as slots that keep one direction.
      turn_ = turn_ == up ? down : up;
      auto busy = [](const Slot& other) { return other.piece.has_value(); };
      if (std::none_of(slots_.begin(), slots_.end(), busy) && !mover_.await_work()) return;
      if ((slot.piece = mover_.take(turn_))) attempt(slot, &Worker::launch);
    }
  }

 private:
  // Runs a step, which returns whether the piece is through.
  void attempt(Slot& slot, bool (Worker::*step)(Slot&)) {
    Task& task = *slot.piece->task;
    try {
      if (!(this->*step)(slot)) return;
    } catch (...) {
      task.fail(std::current_exception());
      Route route = task.move.route;
      // guard: failed-piece-drains-stream
      if (route != across && !drain(*context_, streams_[route]->handle())) task.stranded = true;
      mover_.cancel(task);
    }
    mover_.settle(*slot.piece);
    slot.piece.reset();
  }

  bool launch(Slot& slot) {
    const auto& [task, offset, size] = *slot.piece;
    const Move& move = task->move;
    if (move.route == across) return copy_across(slot), true;
    Context::Scope scope(*context_);
    const Driver& driver = context_->driver;
    Handle stream = streams_[move.route]->handle();
    if (move.route == up) {
      context_->declare(slot.bytes, size, true);
      move.host.gather(slot.bytes, offset, size);
    }
    Address device = move.device + offset;
    if (move.route == up)
      driver.check(driver.copy_up(device, slot.bytes, size, stream), "cuMemcpyHtoDAsync");
    else
      driver.check(driver.copy_down(slot.bytes, device, size, stream), "cuMemcpyDtoHAsync");
    // guard: slots-event-follows-copy
    slot.copied->record(stream);
    return false;
  }

  bool land(Slot& slot) {
    const auto& [task, offset, size] = *slot.piece;
    // The slot is the device's until its copy ends. That takes tens of µs, so the driver spins.
    // guard: slot-waits-for-copy
    slot.copied->synchronize();
    if (task->move.route == down) {
      context_->declare(slot.bytes, size, false);
      task->move.host.scatter(slot.bytes, offset, size, true);
    }
    return true;
  }

  bool has_gone_up(Slot& slot) {
    // guard: upload-ends-early-only-if-copied
    return slot.piece->task->move.route == up && slot.copied->done();
  }

  void copy_across(Slot& slot) {
    const auto& [task, offset, size] = *slot.piece;
    const HostView &source = task->move.host, &target = *task->move.target;
    bool large = task->size > cacheable || context_;
    if (source.packed() && !target.swapped())
      return target.scatter(source.packed() + offset, offset, size, large);
    if (target.packed()) return source.gather(target.packed() + offset, offset, size);
    source.gather(slot.bytes, offset, size);
    target.scatter(slot.bytes, offset, size, large);
  }

  Mover& mover_;
  const ContextPtr context_;
  std::unique_ptr<Stream> streams_[2];
  std::vector<Slot> slots_;
  Route turn_;
};

std::shared_ptr<Mover> Mover::start(ContextPtr context, const Team& team) {
  std::shared_ptr<Mover> mover(new Mover(std::move(context), team), [](Mover* dead) {
    if (!dead->fork_guard_.inherited()) delete dead;
  });
  mover->launch();
  return mover;
}

Mover::Mover(ContextPtr context, const Team& team) : context_(std::move(context)), team_(team) {}

void Mover::launch() {
  ring_ = std::make_unique<Pages>(team_.threads * team_.slots * team_.slot_size, context_,
                                  team_.threads);
  for (int i = 0; i < team_.threads; ++i) workers_.push_back(std::make_unique<Worker>(*this, i));
  for (auto& worker : workers_) threads_.emplace_back(&Worker::run, worker.get());
  if (context_) threads_.emplace_back(&Mover::keep_gates, this);
}

Mover::~Mover() {
  // No job is left: each keeps its mover alive.
  stopping_ = true;
  work_.raise(), gates_.raise();
  for (auto& thread : threads_) thread.join();
}

JobPtr Mover::submit(Move move) {
  if (move.piece == 0 || move.piece > team_.slot_size || move.piece % 64)
    throw std::invalid_argument("a piece must be whole cache lines, and fit a slot");
  if (move.target && move.target->size() != move.host.size())
    throw std::invalid_argument("the views differ in size");
  // guard: job-starts-behind-gate
  bool open = !move.gate || move.gate->done();
  // A gate behind a short kernel opens sooner than its keeper could wake.
  for (double until = now() + (team_.spin ? gate_spin : 0); !open && !queued_ && now() < until;)
    open = move.gate->done();
  auto task = std::make_shared<Task>(std::move(move), weak_from_this());
  if (task->size == 0) return task->finish(), task;
  {
    std::lock_guard lock(mutex_);
    open ? enqueue(task) : gated_.push_back(task);
  }
  (open ? work_ : gates_).raise();
  return task;
}

void Mover::enqueue(const TaskPtr& task) {
  ready_[task->move.route].push_back(task);
  ++queued_;
}

// Watches the gates on the host. A copy that waited on the device would hold its slot meanwhile,
// and one blocking wait would put every other job behind the slowest kernel.
void Mover::keep_gates() {
  settle_in("gapless-gates", team_.cpus);
  for (double since = now();;) {
    const auto seen = gates_.count();
    std::unique_lock lock(mutex_);
    std::vector<TaskPtr> waiting(gated_.begin(), gated_.end());
    lock.unlock();
    if (waiting.empty() && stopping_) return;
    if (waiting.empty()) {
      gates_.wait(seen);
      since = now();
      continue;
    }
    for (const auto& task : waiting)
      if (admit(task)) since = now();
    waiting.clear();
    gates_.wait(seen, poll_interval(now() - since));
  }
}

bool Mover::admit(const TaskPtr& task) {
  try {
    // guard: keeper-opens-only-open-gates
    if (!task->move.gate->done()) return false;
  } catch (const DriverFailure&) {
    task->fail(std::current_exception());
    return cancel(*task), false;
  }
  {
    std::lock_guard lock(mutex_);
    if (erase(gated_, *task)) enqueue(task);
  }
  return work_.raise(), true;
}

// Returns false if the mover is stopping instead.
bool Mover::await_work() {
  for (double until = now() + team_.spin; !queued_;) {
    const auto seen = work_.count();
    if (stopping_) return false;
    if (now() < until)
      relax();
    else if (!queued_)
      work_.wait(seen), until = now() + team_.spin;
  }
  return true;
}

std::optional<Mover::Piece> Mover::take(Route preferred) {
  if (!queued_) return std::nullopt;
  std::lock_guard lock(mutex_);
  // Copies across come first: a reader is waiting for each.
  for (Route route : {across, preferred, preferred == up ? down : up}) {
    if (ready_[route].empty()) continue;
    TaskPtr task = ready_[route].front();
    Piece piece{task, task->taken, std::min(task->move.piece, task->size - task->taken)};
    if (task->taken == 0) task->started = now();
    task->taken += piece.size, ++task->out;
    if (task->taken == task->size) ready_[route].pop_front(), --queued_;
    return piece;
  }
  return std::nullopt;
}

void Mover::settle(const Piece& piece) {
  Task& task = *piece.task;
  {
    std::lock_guard lock(mutex_);
    // guard: job-ends-with-last-piece
    if (--task.out || task.taken < task.size) return;
  }
  task.finish();
}

void Mover::cancel(Task& task) {
  std::lock_guard lock(mutex_);
  if (task.taken == task.size) return;
  task.fail(std::make_exception_ptr(std::runtime_error("the transfer was cancelled")));
  erase(gated_, task);
  if (erase(ready_[task.move.route], task)) --queued_;
  task.taken = task.size;
  // guard: cancelled-job-waits-for-pieces
  if (!task.out) task.finish();
}

}  // namespace gapless
