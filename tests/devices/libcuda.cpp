// The simulator under CUDA's names, so that the loader can be tested without a GPU.
// $STUB_INIT is what cuInit returns.
#include <cstdlib>

#include "sim/sim.h"

using namespace gapless;

namespace {
const Driver table = [] {
  Driver driver = sim::driver();
  driver.init = [](unsigned) {
    return std::getenv("STUB_INIT") ? std::atoi(std::getenv("STUB_INIT")) : 0;
  };
  return driver;
}();
}  // namespace

#define GAPLESS_EXPORT(name, symbol, parameters, arguments) \
  extern "C" Status symbol parameters { return table.name arguments; }
GAPLESS_DRIVER_FUNCTIONS(GAPLESS_EXPORT)
