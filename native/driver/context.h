// One card's primary context, and the streams and events made in it.
#pragma once

#include <memory>
#include <utility>

#include "driver/driver.h"
#include "driver/process.h"

namespace gapless {

class Context {
 public:
  Context(const Driver& driver, int ordinal);

  // Makes the context current on this thread for a scope, then puts back what was there.
  class Scope {
   public:
    explicit Scope(const Context& context);
    ~Scope();
    Scope(const Scope&) = delete;

   private:
    const Driver& driver_;
    bool pushed_ = false, swapped_ = false;
    int capture_mode_ = cu::capture_thread_local;
  };

  // For destructors: runs `call` in the context, unless that has become impossible.
  template <class Call>
  void quietly(Call call) const noexcept {
    if (fork_guard.inherited()) return;
    try {
      Scope scope(*this);
      call();
    } catch (const DriverFailure&) {
      // A lost context is reported once, by the call that meets it.
    }
  }

  // Whether the bytes lie inside one page-locked range: a copy may not span two.
  bool is_pinned(const void* start, std::size_t size) const;
  // Uploads pageable memory, which the driver has read by the time it returns. Returns false,
  // having done nothing, if the card could read it later instead: page-locked or managed memory,
  // or any at all where the card shares the host's page tables.
  bool send(const void* start, std::size_t size, Address to, Handle stream) const;
  void copy(Address to, Address from, std::size_t size, Handle stream) const;
  void declare(const void* start, std::size_t size, bool write) const;
  void synchronize(Handle stream) const;

  const Driver& driver;
  const ForkGuard fork_guard;

 private:
  struct Range {
    unsigned type;  // 0 for memory that the driver does not know
    Address first, last;
  };
  Range range_at(Address address) const;

  Handle handle_ = nullptr;
  int shares_pages_ = 0;  // the card reads through the host's page tables, as on Grace Hopper
};
using ContextPtr = std::shared_ptr<Context>;

// A stream that does not synchronize with the default stream.
class Stream {
 public:
  explicit Stream(ContextPtr context);
  ~Stream();
  Stream(const Stream&) = delete;
  Handle handle() const { return handle_; }

 private:
  ContextPtr context_;
  Handle handle_ = nullptr;
};

// A point in a stream. It is recorded as it is made, so nobody can wait on an unrecorded event.
class Event {
 public:
  Event(ContextPtr context, Handle stream, bool timed = false);
  ~Event();
  Event(const Event&) = delete;

  // Moves the point. Only for an event that has one user, who has seen it complete.
  void record(Handle stream);
  bool done() const;
  void synchronize() const;
  void order_before(Handle stream) const;  // later work on `stream` waits for this point
  double seconds_since(const Event& earlier) const;

 private:
  ContextPtr context_;
  Handle handle_ = nullptr;
};
using EventPtr = std::shared_ptr<Event>;

}  // namespace gapless
