// The simulator's entries in the table of driver functions, with CUDA's rules for each.
#include <cstdio>
#include <cstring>

#include "driver/process.h"
#include "sim/machine.h"

namespace gapless::sim {
namespace {

thread_local std::vector<Handle> contexts;  // a context is its card's number plus one

Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }
Status known(int card) { return card >= 0 && card < cards ? cu::success : cu::invalid_device; }

Status init(unsigned) { return cu::success; }
Status version(int* number) { return *number = 13000, cu::success; }
Status device_count(int* count) { return *count = cards, cu::success; }

Status error_string(Status status, const char** text) {
  thread_local std::string message;
  message = "simulated error";
  if (status == cu::out_of_memory) message = "out of memory";
  if (status == race) call([](Machine& m) { message = m.last_race; }, false);
  return *text = message.c_str(), cu::success;
}

Status device_name(char* name, int size, int card) {
  return std::snprintf(name, size, "simulated GPU"), known(card);
}

Status device_bus(char* bus, int size, int card) {
  return std::snprintf(bus, size, "ffff:ff:%02x.0", card), known(card);
}

// The second card reads pageable memory in place, as one that shares the host's page tables may.
bool shares_pages(int card) { return card == 1; }

Status device_attribute(int* value, int name, int card) {
  return *value = name == cu::device_uses_host_page_tables && shares_pages(card), known(card);
}

Status device_memory(std::size_t* bytes, int card) {
  return call([&](Machine& m) { *bytes = m.capacity; }, false), known(card);
}

Status context_retain(Handle* context, int card) {
  return *context = reinterpret_cast<Handle>(Address{1} + card), known(card);
}

Status context_current(Handle* context) {
  return *context = contexts.empty() ? nullptr : contexts.back(), cu::success;
}

Status context_device(int* card) {
  if (contexts.empty()) return cu::invalid_context;
  return *card = static_cast<int>(address(contexts.back())) - 1, cu::success;
}

Status context_push(Handle context) { return contexts.push_back(context), cu::success; }

Status context_pop(Handle* context) {
  if (contexts.empty()) return cu::invalid_context;
  return *context = contexts.back(), contexts.pop_back(), cu::success;
}

Status stream_create(Handle* stream, unsigned) {
  return call([&](Machine& m) { *stream = *m.streams.insert(&m.schedule.create(m.card())).first; });
}

Status stream_destroy(Handle stream) {
  return call([&](Machine& m) { m.streams.erase(&m.stream(stream)); }, false);
}

Status stream_synchronize(Handle stream) {
  return call([&](Machine& m) { m.synchronize(m.stream(stream)); });
}

const Marker& recorded(Machine& m, Handle event) {
  const Marker& marker = m.event(event);
  // CUDA lets this pass, and orders nothing.
  if (!marker.point.queue) throw Race("race: a wait on an event that has not been recorded");
  return marker;
}

Status stream_wait(Handle stream, Handle event, unsigned) {
  return call([&](Machine& m) {
    const Marker& marker = recorded(m, event);
    m.schedule.wait(m.stream(stream), marker.point, marker.clock);
  });
}

Status event_create(Handle* event, unsigned flags) {
  return call([&](Machine& m) {
    Marker marker{m.card(), !(flags & cu::event_without_timing), {}, {}, nullptr};
    // Handles are never used twice, so a stale one is always caught.
    m.events[*event = reinterpret_cast<Handle>(++m.last_event)] = marker;
  });
}

Status event_destroy(Handle event) {
  return call([&](Machine& m) { m.event(event), m.events.erase(event); }, false);
}

Status event_record(Handle event, Handle stream) {
  return call([&](Machine& m) {
    Marker& marker = m.event(event);
    Queue& queue = m.stream(stream);
    if (queue.card != marker.card) throw cu::invalid_handle;
    auto time = marker.time = std::make_shared<double>(0);
    marker.point = m.schedule.issue(queue, {}, [time] { *time = now(); });
    marker.clock = queue.clock;
    // A time means something only if the work before it is not put off.
    if (marker.timed) m.schedule.run_to(marker.point);
  });
}

Status event_query(Handle event) {
  return call([&](Machine& m) {
    const Marker& marker = recorded(m, event);
    m.schedule.run_some();
    if (m.schedule.chance(3)) m.schedule.run_to(marker.point);
    if (marker.point.queue->ran < marker.point.tick) throw cu::not_ready;
    m.schedule.observe(marker.clock);
  });
}

Status event_synchronize(Handle event) {
  return call([&](Machine& m) {
    Marker marker = recorded(m, event);
    m.run_to(marker.point);
    m.schedule.observe(marker.clock);
  });
}

Status event_elapsed(float* milliseconds, Handle first, Handle second) {
  return call([&](Machine& m) {
    const Marker &a = recorded(m, first), &b = recorded(m, second);
    if (!a.timed || !b.timed) throw cu::invalid_handle;
    if (!*a.time || !*b.time) throw cu::not_ready;
    *milliseconds = static_cast<float>((*b.time - *a.time) * 1e3);
  });
}

Status memory_allocate(Address* block, std::size_t size) {
  return call([&](Machine& m) {
    if (!size) throw cu::invalid_value;
    std::memset(reinterpret_cast<void*>(*block = m.reserve(size, nullptr)), poison, size);
  });
}

Status memory_free(Address block) {
  return call([&](Machine& m) { m.unreserve(block); }, false);
}

Status memory_info(std::size_t* free, std::size_t* total) {
  return call([&](Machine& m) { *total = m.capacity, *free = m.capacity - m.reserved[m.card()]; });
}

// The last registration that shares a byte with the range, or null.
const std::pair<const Address, std::size_t>* touching(Machine& m, Address start, std::size_t size) {
  auto after = m.registrations.lower_bound(start + size);
  if (after == m.registrations.begin()) return nullptr;
  --after;
  return after->first + after->second > start ? &*after : nullptr;
}

Status host_register(void* start, std::size_t size, unsigned) {
  return call([&](Machine& m) {
    m.card();
    if (touching(m, address(start), size)) throw cu::already_registered;
    m.registrations[address(start)] = size;
  });
}

Status host_unregister(void* start) {
  return call(
      [&](Machine& m) {
        auto found = m.registrations.find(address(start));
        if (found == m.registrations.end()) throw cu::not_registered;
        m.schedule.host_access({found->first, found->second, true, "unlocking host memory"});
        m.registrations.erase(found);
      },
      false);
}

Status pointer_attributes(unsigned count, int* names, void** values, Address pointer) {
  return call([&](Machine& m) {
    const auto* range = touching(m, pointer, 1);
    for (unsigned i = 0; range && i < count; ++i) {
      if (names[i] == cu::pointer_memory_type) *static_cast<unsigned*>(values[i]) = cu::memory_host;
      if (names[i] == cu::pointer_range_start) *static_cast<Address*>(values[i]) = range->first;
      if (names[i] == cu::pointer_range_size) *static_cast<std::size_t*>(values[i]) = range->second;
    }
  });
}

Status copy(Address host, Address device, std::size_t size, Handle stream, bool up) {
  return call([&](Machine& m) {
    Queue& queue = m.stream(stream);
    m.require_device(device, size);
    const auto* range = touching(m, host, size);
    if (range && (host < range->first || host + size > range->first + range->second))
      throw cu::invalid_value;
    const char* what = up ? "an upload" : "a download";
    if (up && !range && !shares_pages(queue.card)) {
      // The driver takes a copy of pageable memory, so the caller may reuse it at once.
      std::string bytes(reinterpret_cast<const char*>(host), size);
      m.schedule.issue(queue, {{device, size, true, what}}, [device, bytes = std::move(bytes)] {
        std::memcpy(reinterpret_cast<void*>(device), bytes.data(), bytes.size());
      });
      return;
    }
    // CUDA says that a download to pageable memory may block, so nothing may count on it.
    m.schedule.issue(queue, {{host, size, !up, what}, {device, size, up, what}}, [=] {
      std::memcpy(reinterpret_cast<void*>(up ? device : host),
                  reinterpret_cast<void*>(up ? host : device), size);
    });
  });
}

Status copy_up(Address to, const void* from, std::size_t size, Handle stream) {
  return copy(address(from), to, size, stream, true);
}

Status copy_down(void* to, Address from, std::size_t size, Handle stream) {
  return copy(address(to), from, size, stream, false);
}

Status copy_within(Address to, Address from, std::size_t size, Handle stream) {
  return call([&](Machine& m) {
    m.require_device(to, size), m.require_device(from, size);
    m.schedule.issue(
        m.stream(stream), {{from, size, false, "a kernel"}, {to, size, true, "a kernel"}},
        [=] { std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size); });
  });
}

Status host_access(const void* start, std::size_t size, bool write) {
  return call(
      [&](Machine& m) {
        // A card whose context is lost runs nothing more, so nothing can race with it.
        bool lost = m.sticky && m.failing_call && m.calls >= m.failing_call;
        if (!lost) m.schedule.host_access({address(start), size, write, "the host"});
      },
      false);
}

}  // namespace

const Driver& driver() {
#define GAPLESS_ENTRY(name, symbol, parameters, arguments) name,
  static const Driver table{GAPLESS_DRIVER_FUNCTIONS(GAPLESS_ENTRY) host_access};
#undef GAPLESS_ENTRY
  return table;
}

}  // namespace gapless::sim
