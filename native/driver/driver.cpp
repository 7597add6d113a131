#include "driver/driver.h"

#include <dlfcn.h>

namespace gapless {

std::string Driver::describe(Status status) const {
  const char* text = nullptr;
  if (error_string(status, &text) != cu::success || !text) return "unknown error";
  return text;
}

void Driver::check(Status status, const char* call) const {
  if (status != cu::success) throw DriverFailure(status, call + (": " + describe(status)));
}

const Driver& load_cuda() {
  static const Driver driver = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw std::runtime_error(dlerror());
    Driver table;
#define GAPLESS_LOAD(name, symbol, parameters, arguments)                       \
  table.name = reinterpret_cast<decltype(table.name)>(dlsym(library, #symbol)); \
  if (!table.name) throw std::runtime_error("libcuda.so.1 has no " #symbol);
    GAPLESS_DRIVER_FUNCTIONS(GAPLESS_LOAD)
#undef GAPLESS_LOAD
    table.swap_capture_mode = reinterpret_cast<decltype(table.swap_capture_mode)>(
        dlsym(library, "cuThreadExchangeStreamCaptureMode"));
    return table;
  }();
  return driver;
}

}  // namespace gapless
