#include "bindings/python.h"

namespace gapless {

void bind_reader(nb::module_) {}

}  // namespace gapless
