// Wakes sleeping threads with one system call. A condition variable would make them pass through
// its mutex one by one, and each would sleep again on the way.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>
#include <ctime>

namespace gapless {

class Signal {
 public:
  // Read this before looking at the state that the signal is about.
  std::uint32_t count() const { return count_; }

  // Sleeps unless the signal has been raised since `seen`. It may return early.
  void wait(std::uint32_t seen, double timeout = 3600) {
    auto seconds = static_cast<std::time_t>(timeout);
    timespec span{seconds, static_cast<long>((timeout - seconds) * 1e9)};
    ++sleepers_;
    syscall(SYS_futex, &count_, FUTEX_WAIT_PRIVATE, seen, &span, nullptr, 0);
    --sleepers_;
  }

  void raise(int threads = INT_MAX) {
    ++count_;
    if (sleepers_) syscall(SYS_futex, &count_, FUTEX_WAKE_PRIVATE, threads, nullptr, nullptr, 0);
  }

 private:
  std::atomic<std::uint32_t> count_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace gapless
