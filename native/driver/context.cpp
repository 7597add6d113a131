#include "driver/context.h"

namespace gapless {

Context::Context(const Driver& driver, int ordinal) : driver(driver) {
  // Never released: the frameworks share it, and it ends with the process.
  driver.check(driver.context_retain(&handle_, ordinal), "cuDevicePrimaryCtxRetain");
  driver.check(driver.device_attribute(&shares_pages_, cu::device_uses_host_page_tables, ordinal),
               "cuDeviceGetAttribute");
}

Context::Scope::Scope(const Context& context) : driver_(context.driver) {
  if (context.fork_guard.inherited())
    throw DriverFailure(cu::invalid_context, "the context belongs to the parent of this process");
  Handle current = nullptr;
  driver_.check(driver_.context_current(&current), "cuCtxGetCurrent");
  pushed_ = current != context.handle_;
  if (pushed_) driver_.check(driver_.context_push(context.handle_), "cuCtxPushCurrent");
  // In the default mode, a look at an event would fail while another thread captures a graph, and
  // spoil the capture.
  swapped_ = driver_.swap_capture_mode && driver_.swap_capture_mode(&capture_mode_) == cu::success;
}

Context::Scope::~Scope() {
  if (swapped_) driver_.swap_capture_mode(&capture_mode_);
  Handle popped;
  if (pushed_) driver_.context_pop(&popped);
}

Context::Range Context::range_at(Address address) const {
  unsigned type = 0;
  Address first = 0;
  std::size_t length = 0;
  int names[] = {cu::pointer_memory_type, cu::pointer_range_start, cu::pointer_range_size};
  void* values[] = {&type, &first, &length};
  driver.check(driver.pointer_attributes(3, names, values, address), "cuPointerGetAttributes");
  return {type, first, first + length};
}

bool Context::is_pinned(const void* start, std::size_t size) const {
  Scope scope(*this);
  Address address = reinterpret_cast<Address>(start);
  auto [type, first, last] = range_at(address);
  // guard: memory-that-is-registered-in-part-is-not-pinned
  return type == cu::memory_host && first <= address && address + size <= last;
}

bool Context::send(const void* start, std::size_t size, Address to, Handle stream) const {
  Scope scope(*this);
  // guard: pinned-memory-is-not-sent-without-event
  // guard: shared-pages-are-not-sent-without-event
  if (shares_pages_ || range_at(reinterpret_cast<Address>(start)).type) return false;
  Status status = driver.copy_up(to, start, size, stream);
  // That is the driver's answer to a range of which a later part is page-locked.
  if (status != cu::invalid_value) driver.check(status, "cuMemcpyHtoDAsync");
  return status == cu::success;
}

void Context::copy(Address to, Address from, std::size_t size, Handle stream) const {
  Scope scope(*this);
  driver.check(driver.copy_within(to, from, size, stream), "cuMemcpyDtoDAsync");
}

void Context::declare(const void* start, std::size_t size, bool write) const {
  if (driver.host_access) driver.check(driver.host_access(start, size, write), "host access");
}

void Context::synchronize(Handle stream) const {
  Scope scope(*this);
  driver.check(driver.stream_synchronize(stream), "cuStreamSynchronize");
}

Stream::Stream(ContextPtr context) : context_(std::move(context)) {
  Context::Scope scope(*context_);
  const Driver& driver = context_->driver;
  driver.check(driver.stream_create(&handle_, cu::stream_non_blocking), "cuStreamCreate");
}

Stream::~Stream() {
  context_->quietly([&] { context_->driver.stream_destroy(handle_); });
}

Event::Event(ContextPtr context, Handle stream, bool timed) : context_(std::move(context)) {
  Context::Scope scope(*context_);
  const Driver& driver = context_->driver;
  driver.check(driver.event_create(&handle_, timed ? 0 : cu::event_without_timing),
               "cuEventCreate");
  if (Status status = driver.event_record(handle_, stream)) {
    driver.event_destroy(handle_);
    driver.check(status, "cuEventRecord");
  }
}

Event::~Event() {
  context_->quietly([&] { context_->driver.event_destroy(handle_); });
}

void Event::record(Handle stream) {
  Context::Scope scope(*context_);
  context_->driver.check(context_->driver.event_record(handle_, stream), "cuEventRecord");
}

bool Event::done() const {
  Context::Scope scope(*context_);
  Status status = context_->driver.event_query(handle_);
  if (status != cu::not_ready) context_->driver.check(status, "cuEventQuery");
  return status == cu::success;
}

void Event::synchronize() const {
  Context::Scope scope(*context_);
  context_->driver.check(context_->driver.event_synchronize(handle_), "cuEventSynchronize");
}

void Event::order_before(Handle stream) const {
  Context::Scope scope(*context_);
  // guard: stream-waits-for-event
  context_->driver.check(context_->driver.stream_wait(stream, handle_, 0), "cuStreamWaitEvent");
}

double Event::seconds_since(const Event& earlier) const {
  Context::Scope scope(*context_);
  float milliseconds = 0;
  context_->driver.check(context_->driver.event_elapsed(&milliseconds, earlier.handle_, handle_),
                         "cuEventElapsedTime");
  return milliseconds / 1e3;
}

}  // namespace gapless
