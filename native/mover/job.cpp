#include "mover/job.h"

#include <algorithm>

namespace gapless {

void Job::fail(std::exception_ptr error) {
  std::lock_guard lock(mutex_);
  if (!error_) error_ = error;
}

void Job::finish() {
  std::vector<std::shared_ptr<Wakeup>> wakeups;
  {
    std::lock_guard lock(mutex_);
    if (done_) return;
    finished = now();
    done_.store(true, std::memory_order_release);
    wakeups.swap(wakeups_);
  }
  for (const auto& wakeup : wakeups) wakeup->wake();
}

void Job::notify(const std::shared_ptr<Wakeup>& wakeup) {
  std::lock_guard lock(mutex_);
  if (done_)
    wakeup->wake();
  else if (std::find(wakeups_.begin(), wakeups_.end(), wakeup) == wakeups_.end())
    wakeups_.push_back(wakeup);
}

void Job::herald() {
  std::lock_guard lock(mutex_);
  for (const auto& wakeup : wakeups_) wakeup->alert();
}

void Job::rethrow() {
  std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(error_);
}

bool Job::failed() {
  std::lock_guard lock(mutex_);
  return error_ != nullptr;
}

bool StreamJob::done() {
  if (Job::done()) return true;
  try {
    // guard: direct-copy-ends-with-event
    if (end->done()) finish();
  } catch (const DriverFailure&) {
    abandon();
  }
  return Job::done();
}

void StreamJob::abandon() {
  fail(std::current_exception());
  // guard: failed-direct-copy-drains-stream
  if (!drain(*context_, stream_)) stranded = true;
  finish();
}

bool drain(const Context& context, Handle stream) noexcept {
  bool idle = false;
  context.quietly([&] { idle = context.driver.stream_synchronize(stream) == cu::success; });
  return idle;
}

double poll_interval(double waited) { return std::clamp(waited / 64, 20e-6, 2e-3); }

void Wakeup::wake() {
  if (fork_guard.inherited() || rung_.exchange(true)) return;
  // Passing through the lock keeps a wake from falling between the waiter's test and its sleep.
  {
    std::lock_guard lock(mutex_);
  }
  woken_->notify_one();
}

void Wakeup::alert() {
  if (device_spin_ <= spin_ || alerted_.exchange(true)) return;
  {
    std::lock_guard lock(mutex_);
  }
  woken_->notify_one();
}

bool Wakeup::watch(const JobPtr& job) {
  if (job->done()) return true;
  if (!job->polled())
    job->notify(shared_from_this());
  else if (std::find(polled_.begin(), polled_.end(), job) == polled_.end()) {
    // A caller that is never idle never waits, so the list is also trimmed here.
    auto ended = [](const JobPtr& other) { return other->Job::done(); };
    auto live = std::remove_if(polled_.begin(), polled_.end(), ended);
    if (live != polled_.end()) rung_ = true;
    polled_.erase(live, polled_.end());
    polled_.push_back(job);
  }
  return false;
}

bool Wakeup::answered() {
  if (rung_.load(std::memory_order_relaxed) && rung_.exchange(false)) return true;
  return std::any_of(polled_.begin(), polled_.end(), [](auto& job) { return job->done(); });
}

bool Wakeup::wait(double timeout) {
  const double start = now();
  if (!waiting_since_) waiting_since_ = start;
  double spin_until = waiting_since_ + (polled_.empty() ? spin_ : device_spin_);
  while (!answered()) {
    double time = now(), waited = time - waiting_since_, left = start + timeout - time;
    if (left <= 0) return false;
    if (alerted_.exchange(false)) spin_until = time + device_spin_;
    if (time < spin_until) {
      // Spaced out, because each query takes a lock that the mover's threads need.
      while (now() < time + 2e-6 && !rung_.load(std::memory_order_relaxed)) relax();
      continue;
    }
    std::chrono::duration<double> nap(polled_.empty() ? left
                                                      : std::min(left, poll_interval(waited)));
    std::unique_lock lock(mutex_);
    woken_->wait_for(lock, nap, [&] { return rung_ || alerted_; });
  }
  polled_.clear();
  waiting_since_ = 0;
  return true;
}

}  // namespace gapless
