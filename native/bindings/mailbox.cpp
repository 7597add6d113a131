#include "bindings/python.h"

namespace gapless {

void bind_mailbox(nb::module_) {}

}  // namespace gapless
