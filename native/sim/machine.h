// The state behind the simulated driver, shared by its two faces: driver.cpp and framework.cpp.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

#include "sim/schedule.h"
#include "sim/sim.h"

namespace gapless::sim {

constexpr int cards = 2;
constexpr int poison = 0xA5;

struct Allocation {
  std::size_t size;
  int card;
  Queue* queue;  // the stream whose cache it belongs to, if it is the framework's
};

struct Marker {  // an event
  int card;
  bool timed;
  Point point;
  Clock clock;
  std::shared_ptr<double> time;
};

struct Machine {
  Machine();

  std::mutex mutex;
  std::condition_variable released;
  Schedule schedule;
  Queue* default_streams[cards];
  std::set<Queue*> streams;
  std::map<Handle, Marker> events;
  std::map<Address, Allocation> allocations;
  std::map<Address, std::size_t> registrations;
  std::multimap<std::pair<Queue*, std::size_t>, Address> cache;
  std::size_t capacity = std::size_t{16} << 30, reserved[cards] = {}, used = 0, peak = 0;
  std::size_t calls = 0, failing_call = 0;
  Address last_event = 0;
  Status failure = cu::success;
  bool sticky = false;
  std::string races, last_race;

  // These throw a Status.
  int card() const;  // of the calling thread's current context
  Queue& stream(Handle handle);
  Marker& event(Handle handle);
  void require_device(Address start, std::size_t size) const;
  Address reserve(std::size_t size, Queue* queue);
  void unreserve(Address block);
  // Runs the work up to `point`, giving up the lock while a test holds a stream in its way.
  void run_to(Point point);
  void synchronize(Queue& queue);
};

Machine& machine();

// Runs `body` under the lock as one driver call, which may be the one that is set to fail.
Status call(const std::function<void(Machine&)>& body, bool fallible = true);

}  // namespace gapless::sim
