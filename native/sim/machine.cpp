#include "sim/machine.h"

#include <pthread.h>

#include <cstdlib>
#include <utility>

namespace gapless::sim {

Machine::Machine() {
  for (int i = 0; i < cards; ++i) default_streams[i] = &schedule.create(i);
}

Machine& machine() {
  static Machine* state = [] {
    // A child starts afresh: the old lock may be held by a thread that did not come along.
    pthread_atfork(nullptr, nullptr, [] { new (&machine()) Machine; });
    return new Machine;
  }();
  return *state;
}

Status call(const std::function<void(Machine&)>& body, bool fallible) {
  Machine& m = machine();
  std::lock_guard lock(m.mutex);
  if (fallible) {
    ++m.calls;
    if (m.failing_call && (m.calls == m.failing_call || (m.sticky && m.calls > m.failing_call)))
      return m.failure;
  }
  try {
    body(m);
    return cu::success;
  } catch (Status status) {
    return status;
  } catch (const Race& found) {
    m.last_race = found.what();
    if (m.races.size() < 4096) m.races += m.last_race + "\n";
    return race;
  }
}

int Machine::card() const {
  int ordinal;
  if (Status status = driver().context_device(&ordinal)) throw status;
  return ordinal;
}

Queue& Machine::stream(Handle handle) {
  if (!handle) return *default_streams[card()];
  auto* queue = static_cast<Queue*>(handle);
  if (!streams.count(queue)) throw cu::invalid_handle;
  return *queue;
}

Marker& Machine::event(Handle handle) {
  auto found = events.find(handle);
  if (found == events.end()) throw cu::invalid_handle;
  return found->second;
}

void Machine::require_device(Address start, std::size_t size) const {
  auto after = allocations.upper_bound(start);
  if (after == allocations.begin()) throw cu::invalid_value;
  const auto& [first, allocation] = *--after;
  if (start + size > first + allocation.size) throw cu::invalid_value;
  if (allocation.card != card()) throw cu::invalid_context;
}

Address Machine::reserve(std::size_t size, Queue* queue) {
  int ordinal = card();
  if (size > capacity || reserved[ordinal] + size > capacity) throw cu::out_of_memory;
  void* bytes = nullptr;
  if (posix_memalign(&bytes, 256, size)) throw cu::out_of_memory;
  reserved[ordinal] += size;
  allocations[reinterpret_cast<Address>(bytes)] = {size, ordinal, queue};
  return reinterpret_cast<Address>(bytes);
}

void Machine::unreserve(Address block) {
  auto found = allocations.find(block);
  if (found == allocations.end()) throw cu::invalid_value;
  schedule.host_access({block, found->second.size, true, "freeing device memory"});
  reserved[found->second.card] -= found->second.size;
  allocations.erase(found);
  std::free(reinterpret_cast<void*>(block));
}

void Machine::run_to(Point point) {
  std::unique_lock lock(mutex, std::adopt_lock);
  schedule.run_some();
  released.wait(lock, [&] { return schedule.run_to(point); });
  lock.release();
}

void Machine::synchronize(Queue& queue) {
  Clock clock = queue.clock;
  run_to({&queue, queue.issued});
  schedule.observe(clock);
}

Census census() {
  Census result;
  call(
      [&](Machine& m) {
        result = {m.calls, m.streams.size(), m.events.size(), m.registrations.size(), m.used,
                  m.peak};
      },
      false);
  return result;
}

void seed(std::uint64_t seed) {
  call([&](Machine& m) { m.schedule.seed(seed); }, false);
}

void set_memory(std::size_t bytes_per_card) {
  call([&](Machine& m) { m.capacity = bytes_per_card, m.peak = m.used; }, false);
}

void hold(Handle stream, bool held) {
  driver().check(call([&](Machine& m) { m.stream(stream).held = held; }, false), "hold");
  machine().released.notify_all();
}

void fail(std::size_t nth, Status status, bool sticky) {
  call(
      [&](Machine& m) {
        m.failing_call = nth ? m.calls + nth : 0, m.failure = status, m.sticky = sticky;
      },
      false);
}

std::string take_races() {
  std::string races;
  call([&](Machine& m) { races = std::exchange(m.races, ""); }, false);
  return races;
}

}  // namespace gapless::sim
