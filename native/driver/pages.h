// A mapping of host memory, on huge pages where it can be, page-locked if it is given a context.
#pragma once

#include "driver/context.h"

namespace gapless {

class Pages {
 public:
  // `threads` fault the pages in side by side, which is five times faster than cuMemHostAlloc.
  Pages(std::size_t size, ContextPtr context, int threads);
  ~Pages();
  Pages(const Pages&) = delete;

  char* data() const { return data_; }
  std::size_t size() const { return size_; }

  // Unlocking pages waits for the whole device, so it stalls behind a resident kernel. Between
  // these two calls, which nest, dead pages are kept; the last `resume_frees` frees them.
  static void defer_frees();
  static void resume_frees();

 private:
  char* data_;
  std::size_t size_;
  ContextPtr context_;
};

}  // namespace gapless
