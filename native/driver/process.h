// What all native parts need from the process: a clock, a polite spin, and word of a fork.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>

namespace gapless {

// Seconds on the clock of Python's time.perf_counter.
inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A member that tells whether its object came through a fork. Such an object's threads are gone,
// its locks may be held and its driver is unusable, so its destructor must leave it alone.
class Birth {
 public:
  bool inherited() const { return born_ != generation().load(std::memory_order_relaxed); }

 private:
  static std::atomic<int>& generation() {
    static std::atomic<int> count{pthread_atfork(nullptr, nullptr, [] { ++generation(); })};
    return count;
  }
  int born_ = generation().load(std::memory_order_relaxed);
};

}  // namespace gapless
