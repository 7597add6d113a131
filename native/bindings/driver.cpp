// Calls that return at once keep the GIL: beside a busy thread, getting it back takes 5 ms.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "bindings/python.h"
#include "driver/alias.h"
#include "sim/sim.h"

namespace gapless {
namespace {

using namespace nb::literals;

// A larger upload of pageable memory waits for the work before it in its stream.
constexpr Py_ssize_t sent_at_once = 64 << 10;

template <class Value, class Call, class... Arguments>
Value ask(const Driver& driver, const char* name, Call call, Arguments... arguments) {
  Value value{};
  driver.check(call(&value, arguments...), name);
  return value;
}

std::string ask_text(const Driver& driver, const char* name, Status (*call)(char*, int, int),
                     int card) {
  char text[256] = {};
  driver.check(call(text, sizeof text, card), name);
  return text;
}

void bind_context(nb::module_& module) {
  nb::class_<ContextRef>(module, "Context")
      .def("__init__",
           [](ContextRef* self, const Driver& driver, int ordinal) {
             WithoutGil released;
             new (self) ContextRef{std::make_shared<Context>(driver, ordinal)};
           })
      .def(
          "record",
          [](ContextRef& self, Address stream, bool timed) {
            return EventRef{std::make_shared<Event>(self.ptr, handle(stream), timed)};
          },
          "stream"_a, "timed"_a = false)
      .def(
          "synchronize",
          [](ContextRef& self, Address stream) { self.ptr->synchronize(handle(stream)); }, NoGil())
      .def("is_pinned",
           [](ContextRef& self, const OwnedView& host) {
             char* bytes = host.view.packed();
             return bytes && self.ptr->is_pinned(Alias::resolve(bytes), host.view.size());
           })
      .def("send",
           [](ContextRef& self, nb::handle array, Address to, Address stream) {
             Buffer buffer(array, PyBUF_STRIDES);
             if (!PyBuffer_IsContiguous(&buffer.view, 'C')) return false;
             std::optional<WithoutGil> released;
             if (buffer.view.len > sent_at_once) released.emplace();
             return self.ptr->send(buffer.view.buf, buffer.view.len, to, handle(stream));
           })
      .def("receive",
           [](ContextRef& self, nb::handle array, Address from, Address stream) {
             Buffer buffer(array, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE);
             WithoutGil released;
             Context::Scope scope(*self.ptr);
             const Driver& driver = self.ptr->driver;
             driver.check(driver.copy_down(buffer.view.buf, from, buffer.view.len, handle(stream)),
                          "cuMemcpyDtoHAsync");
             // CUDA says only that a download to pageable memory may block, not that it does.
             // guard: download-to-pageable-memory-is-waited-for
             self.ptr->synchronize(handle(stream));
           })
      .def("copy", [](ContextRef& self, Address to, Address from, std::size_t size,
                      Address stream) { self.ptr->copy(to, from, size, handle(stream)); })
      .def("declare",
           [](ContextRef& self, const OwnedView& host, bool write) {
             if (char* bytes = host.view.packed())
               self.ptr->declare(Alias::resolve(bytes), host.view.size(), write);
           })
      .def("memory_info",
           [](ContextRef& self) {
             Context::Scope scope(*self.ptr);
             std::pair<std::size_t, std::size_t> bytes;
             const Driver& driver = self.ptr->driver;
             driver.check(driver.memory_info(&bytes.first, &bytes.second), "cuMemGetInfo");
             return bytes;
           })
      .def(
          "allocate",
          [](ContextRef& self, std::size_t size) {
            Context::Scope scope(*self.ptr);
            return ask<Address>(self.ptr->driver, "cuMemAlloc", self.ptr->driver.memory_allocate,
                                size);
          },
          NoGil())
      .def(
          "free",
          [](ContextRef& self, Address block) {
            Context::Scope scope(*self.ptr);
            self.ptr->driver.check(self.ptr->driver.memory_free(block), "cuMemFree");
          },
          NoGil())
      .def(
          "register",
          [](ContextRef& self, Address start, std::size_t size) {
            Context::Scope scope(*self.ptr);
            const Driver& driver = self.ptr->driver;
            driver.check(driver.host_register(handle(start), size, cu::register_portable_mapped),
                         "cuMemHostRegister");
          },
          NoGil())
      .def(
          "unregister",
          [](ContextRef& self, Address start) {
            Context::Scope scope(*self.ptr);
            self.ptr->driver.check(self.ptr->driver.host_unregister(handle(start)),
                                   "cuMemHostUnregister");
          },
          NoGil());
}

}  // namespace

void bind_driver(nb::module_& module) {
  nb::class_<Driver>(module, "Driver")
      .def_static("cuda", load_cuda, nb::rv_policy::reference)
      .def_static("sim", sim::driver, nb::rv_policy::reference)
      .def(
          "init", [](const Driver& d) { return d.init(0); }, NoGil())
      .def("describe", &Driver::describe)
      .def("version", [](const Driver& d) { return ask<int>(d, "cuDriverGetVersion", d.version); })
      .def("count", [](const Driver& d) { return ask<int>(d, "cuDeviceGetCount", d.device_count); })
      .def("name", [](const Driver& d,
                      int card) { return ask_text(d, "cuDeviceGetName", d.device_name, card); })
      .def("bus", [](const Driver& d,
                     int card) { return ask_text(d, "cuDeviceGetPCIBusId", d.device_bus, card); })
      .def("memory",
           [](const Driver& d, int card) {
             return ask<std::size_t>(d, "cuDeviceTotalMem", d.device_memory, card);
           })
      .def("ignore_captures",
           [](const Driver& d) {
             int mode = cu::capture_thread_local;
             if (d.swap_capture_mode) d.swap_capture_mode(&mode);
           })
      .def("current", [](const Driver& d) {
        // Asking for the card of no context is an error that profilers and sanitizers report.
        Handle context = nullptr;
        int card = 0;
        bool known = d.context_current(&context) == cu::success && context &&
                     d.context_device(&card) == cu::success;
        return known ? std::optional(card) : std::nullopt;
      });

  nb::class_<EventRef>(module, "Event")
      .def("done", [](EventRef& self) { return self.ptr->done(); })
      .def(
          "synchronize", [](EventRef& self) { self.ptr->synchronize(); }, NoGil())
      .def("order_before",
           [](EventRef& self, Address stream) { self.ptr->order_before(handle(stream)); })
      .def("seconds_since",
           [](EventRef& self, EventRef& earlier) { return self.ptr->seconds_since(*earlier.ptr); });

  bind_context(module);

  nb::class_<Stream>(module, "Stream")
      .def("__init__", [](Stream* self, ContextRef& context) { new (self) Stream(context.ptr); })
      .def_prop_ro("handle", [](Stream& self) { return reinterpret_cast<Address>(self.handle()); });
}

}  // namespace gapless
