#include "mover/bytes.h"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace gapless {
namespace {

constexpr std::size_t line = 64, page = 4096;

template <std::size_t Run>
void copy_elements(char* to, std::int64_t to_stride, const char* from, std::int64_t from_stride,
                   std::size_t count) {
  for (; count; --count, to += to_stride, from += from_stride) std::memcpy(to, from, Run);
}

#if defined(__x86_64__)
bool has_avx2() {
  static const bool answer = __builtin_cpu_supports("avx2");
  return answer;
}

__attribute__((target("avx2"))) inline void stream_line(char* to, const char* from) {
  auto* source = reinterpret_cast<const __m256i*>(from);
  auto* target = reinterpret_cast<__m256i*>(to);
  __m256i low = _mm256_loadu_si256(source), high = _mm256_loadu_si256(source + 1);
  _mm256_stream_si256(target, low);
  _mm256_stream_si256(target + 1, high);
}

__attribute__((target("avx2"))) void stream_run(char* to, const char* from, std::size_t size) {
  std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % line;
  std::memcpy(to, from, at);
  for (; at + line <= size; at += line) {
    // The hardware's own prefetch stops at the end of each page.
    __builtin_prefetch(from + at + page, 0, 2);
    stream_line(to + at, from + at);
  }
  std::memcpy(to + at, from + at, size - at);
}

// Returns how many bytes it swapped.
__attribute__((target("avx2"))) std::size_t swap_vectors(char* data, std::size_t size, int width) {
  alignas(32) char order[32];
  for (int i = 0; i < 32; ++i) order[i] = static_cast<char>((i % 16) ^ (width - 1));
  __m256i shuffle = _mm256_load_si256(reinterpret_cast<__m256i*>(order));
  auto* vector = reinterpret_cast<__m256i*>(data);
  for (std::size_t i = 0; i < size / 32; ++i)
    _mm256_storeu_si256(vector + i, _mm256_shuffle_epi8(_mm256_loadu_si256(vector + i), shuffle));
  return size / 32 * 32;
}
#endif

}  // namespace

void copy_runs(char* to, std::int64_t to_stride, const char* from, std::int64_t from_stride,
               std::size_t run, std::size_t count, [[maybe_unused]] bool bypass_cache) {
  switch (run) {
    case 1: return copy_elements<1>(to, to_stride, from, from_stride, count);
    case 2: return copy_elements<2>(to, to_stride, from, from_stride, count);
    case 4: return copy_elements<4>(to, to_stride, from, from_stride, count);
    case 8: return copy_elements<8>(to, to_stride, from, from_stride, count);
    case 16: return copy_elements<16>(to, to_stride, from, from_stride, count);
  }
#if defined(__x86_64__)
  if (bypass_cache && run >= 16 * line && has_avx2()) {
    for (; count; --count, to += to_stride, from += from_stride) stream_run(to, from, run);
    // No lock or atomic store orders non-temporal stores.
    return _mm_sfence();
  }
#endif
  for (; count; --count, to += to_stride, from += from_stride) {
    // The hardware cannot guess where the next run starts.
    if (count > 1)
      for (std::size_t i = 0; i < std::min(run, 8 * line); i += line)
        __builtin_prefetch(from + from_stride + i);
    std::memcpy(to, from, run);
  }
}

void swap_bytes(char* data, std::size_t size, int width) {
  std::size_t at = 0;
#if defined(__x86_64__)
  if (has_avx2() && 16 % width == 0) at = swap_vectors(data, size, width);
#endif
  for (; at < size; at += width) std::reverse(data + at, data + at + width);
}

}  // namespace gapless
