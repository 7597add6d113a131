// The simulator's streams: work runs late and in a seeded order, and vector clocks check that any
// two accesses to the same bytes are ordered. Not thread-safe: the simulator holds one lock.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "driver/driver.h"

namespace gapless::sim {

struct Queue;
using Tick = std::uint64_t;
using Clock = std::map<Queue*, Tick>;  // for each stream, the last tick that is known to precede

struct Point {
  Queue* queue = nullptr;
  Tick tick = 0;
};

struct Queue {
  struct Operation {
    Point after;
    std::function<void()> run;
  };
  int card = 0;
  bool held = false;  // by a test
  std::deque<Operation> pending;
  Tick issued = 0, ran = 0;
  Tick observed = 0;  // what the host has seen complete, which may be less than what has run
  Clock clock;
};

struct Access {
  Address start;
  std::size_t size;
  bool write;
  const char* what;
};

struct Race : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Schedule {
 public:
  void seed(std::uint64_t seed) { random_.seed(seed); }
  bool chance(int in) { return random_() % in == 0; }
  Queue& create(int card);

  // Throws Race, and queues nothing, if an access is not ordered after those it conflicts with.
  Point issue(Queue& queue, std::initializer_list<Access> accesses, std::function<void()> run);
  void wait(Queue& queue, Point point, const Clock& clock);
  void host_access(const Access& access);
  void observe(const Clock& clock);

  void run_some();           // a few operations that nobody has asked for
  bool run_to(Point point);  // false if a held stream is in the way

  template <class Visit>
  void each_queue(Visit visit) {
    for (Queue& queue : queues_) visit(queue);
  }

 private:
  struct Record {
    Access access;
    Point point;
  };
  void check(const Access& access, const Clock& clock);
  Point push(Queue& queue, Queue::Operation operation);
  void run_next(Queue& queue);

  std::list<Queue> queues_;
  std::vector<Queue*> busy_;
  std::vector<Record> log_;  // accesses whose end the host has not observed
  std::mt19937_64 random_;
};

}  // namespace gapless::sim
