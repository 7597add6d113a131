// Work that ends later, and the wakeup on which a thread waits for any of it.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "driver/context.h"

namespace gapless {

class Wakeup;

// That a job is done means that its memory is no longer touched, unless it is `stranded`.
class Job {
 public:
  virtual ~Job() = default;

  virtual bool done() { return done_.load(std::memory_order_acquire); }
  virtual void cancel() {}
  // Whether the job ends only when `done` is asked, because no thread watches it.
  virtual bool polled() const { return false; }

  void fail(std::exception_ptr error);  // the first error stays
  void finish();
  void notify(const std::shared_ptr<Wakeup>& wakeup);  // fires it at the end, or now
  void herald();  // the end is near, so whoever waits should wake now and spin
  void rethrow();
  bool failed();

  std::size_t size = 0;
  bool borrows = false;  // memory that the caller may unmap or reuse, however it is kept alive
  double started = 0, finished = 0;   // on the host's clock
  std::atomic<bool> stranded{false};  // the device may still use the memory: leak it
  const ForkGuard fork_guard;

 private:
  std::atomic<bool> done_{false};
  std::mutex mutex_;
  std::exception_ptr error_;
  std::vector<std::shared_ptr<Wakeup>> wakeups_;
};
using JobPtr = std::shared_ptr<Job>;

// Work queued on a stream by the caller. It is done when the event behind it is.
class StreamJob : public Job {
 public:
  StreamJob(ContextPtr context, Handle stream) : context_(std::move(context)), stream_(stream) {}

  // Calls `enqueue` between the job's events. A failure ends the job rather than being thrown.
  template <class Enqueue>
  void start(bool timed, Enqueue enqueue) {
    try {
      Context::Scope scope(*context_);
      if (timed) begin = std::make_shared<Event>(context_, stream_, true);
      enqueue();
      end = std::make_shared<Event>(context_, stream_, timed);
    } catch (const DriverFailure&) {
      abandon();
    }
  }
  bool done() override;
  bool polled() const override { return true; }

  EventPtr begin, end;

 private:
  void abandon();

  ContextPtr context_;
  Handle stream_;
};

// After a failed call nothing says what was queued. Returns whether the stream is known to be idle.
bool drain(const Context& context, Handle stream) noexcept;

// How long to sleep between two looks at an event that has been awaited for `waited` seconds.
double poll_interval(double waited);

// Any thread may wake; one thread at a time watches and waits. A wake is kept until the next wait.
class Wakeup : public std::enable_shared_from_this<Wakeup> {
 public:
  // Seconds to spin before sleeping, when waiting for a thread and for the device.
  Wakeup(double spin, double device_spin) : spin_(spin), device_spin_(device_spin) {}
  ~Wakeup() {
    if (fork_guard.inherited()) static_cast<void>(woken_.release());
  }

  void wake();
  void alert();  // makes the waiter spin again, without ending its wait
  // Whether the job is done. If it is not, its end will end the next wait.
  bool watch(const JobPtr& job);
  // Returns false if the time ran out first.
  bool wait(double timeout);

  const ForkGuard fork_guard;

 private:
  bool answered();

  const double spin_, device_spin_;
  std::atomic<bool> rung_{false}, alerted_{false};
  std::mutex mutex_;
  // Leaked after a fork, where destroying it could wait for a thread that is gone.
  std::unique_ptr<std::condition_variable> woken_ = std::make_unique<std::condition_variable>();
  std::vector<JobPtr> polled_;
  double waiting_since_ = 0;
};

}  // namespace gapless
