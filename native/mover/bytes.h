// The inner loops of the mover. Vector instructions are chosen at run time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gapless {

// Copies `count` runs of `run` bytes. With `bypass_cache`, long runs use non-temporal stores.
void copy_runs(char* to, std::int64_t to_stride, const char* from, std::int64_t from_stride,
               std::size_t run, std::size_t count, bool bypass_cache);

// Reverses each group of `width` bytes in place.
void swap_bytes(char* data, std::size_t size, int width);

}  // namespace gapless
