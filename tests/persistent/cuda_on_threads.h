// As much of CUDA C++ as the resident kernel uses, with a host thread for each of its threads.
// Each PTX instruction has only the order that it asks for, unless a comment says otherwise, so
// that ThreadSanitizer can judge the kernel.
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#else
#define __tsan_acquire(address)
#endif

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // the kernel uses shared memory only if it has one block

struct Index {
  unsigned x;
};
thread_local Index threadIdx, blockIdx;

namespace ptx {

using Word = unsigned long long;

// A relaxed store waits here, so that the next one can overtake it as it may on the bus.
thread_local Word *late_at, late_word;
// What relaxed loads have read lately.
thread_local const Word* loaded[16];
thread_local unsigned loads;

void flush() {
  if (late_at) __atomic_store_n(late_at, late_word, RELAXED_STORE);
  late_at = nullptr;
}

// ThreadSanitizer models neither fences nor dependencies.
void acquire_loaded() {
  for (const Word* at : loaded)
    if (at) __tsan_acquire(const_cast<Word*>(at));
}

template <class Value>
Value load(const Value* at, int order) {
  flush();
  if (++loads % 16 == 0) usleep(1);  // the threads that poll outnumber the cores
  return __atomic_load_n(at, order);
}

void ld_acquire_gpu_u32(unsigned& value, const unsigned* at) { value = load(at, __ATOMIC_ACQUIRE); }
void ld_acquire_sys_global_u64(Word& word, const Word* at) { word = load(at, __ATOMIC_ACQUIRE); }
void ld_relaxed_gpu_u32(unsigned& value, const unsigned* at) { value = load(at, __ATOMIC_RELAXED); }
void ld_relaxed_sys_global_u64(Word& word, const Word* at) {
  word = load(at, __ATOMIC_RELAXED);
  loaded[loads % 16] = at;
}
void ld_relaxed_sys_global_v2_u64(Word& low, Word& high, const char* at) {
  low = __atomic_load_n(reinterpret_cast<const Word*>(at), __ATOMIC_RELAXED);
  high = __atomic_load_n(reinterpret_cast<const Word*>(at) + 1, __ATOMIC_RELAXED);
}

void st_relaxed_sys_global_u64(Word* at, Word word) {
  acquire_loaded();  // no store is made before the loads that decide whether it is
  if (!late_at) {
    late_at = at, late_word = word;
    return;
  }
  __atomic_store_n(at, word, RELAXED_STORE);
  usleep(1);
  flush();
}
void st_release_sys_global_u64(Word* at, Word word) {
  acquire_loaded();
  flush();
  __atomic_store_n(at, word, __ATOMIC_RELEASE);
}

void atom_add_release_gpu_u32(unsigned& before, unsigned* at, unsigned share) {
  before = __atomic_fetch_add(at, share, __ATOMIC_RELEASE);
}
void atom_add_relaxed_gpu_u32(unsigned& before, unsigned* at, unsigned share) {
  before = __atomic_fetch_add(at, share, __ATOMIC_RELAXED);
}

void fence_acq_rel_sys() {
  __sync_synchronize();
  acquire_loaded();
}

void mov_u64(Word& globaltimer) {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  globaltimer = time.tv_sec * 1'000'000'000ull + time.tv_nsec;
}

}  // namespace ptx

void atomicExch(ptx::Word* at, ptx::Word word) { __atomic_exchange_n(at, word, __ATOMIC_RELAXED); }

namespace emulated {

constexpr unsigned most = 4;  // blocks, and threads in each

// Two barriers take turns. With one, a thread that ran ahead would order more than CUDA does.
struct Block {
  pthread_barrier_t barriers[2];
  bool votes[2][most];
} blocks[most];
thread_local unsigned turn;
unsigned threads_each;

struct Thread {
  Index block, index;
  void (*kernel)(void*);
  void* argument;
  pthread_t handle;
};

void* run(void* which) {
  const Thread& thread = *static_cast<Thread*>(which);
  blockIdx = thread.block, threadIdx = thread.index;
  thread.kernel(thread.argument);
  ptx::flush();
  return nullptr;
}

// Returns when all the threads have.
void launch(unsigned block_count, unsigned thread_count, void (*kernel)(void*), void* argument) {
  if (block_count > most || thread_count > most) __builtin_trap();
  threads_each = thread_count;
  for (Block& block : blocks)
    for (auto& barrier : block.barriers) pthread_barrier_init(&barrier, nullptr, thread_count);
  Thread threads[most * most];
  for (unsigned i = 0; i < block_count * thread_count; ++i) {
    threads[i] = {{i / thread_count}, {i % thread_count}, kernel, argument, {}};
    if (pthread_create(&threads[i].handle, nullptr, run, &threads[i])) __builtin_trap();
  }
  for (unsigned i = 0; i < block_count * thread_count; ++i)
    pthread_join(threads[i].handle, nullptr);
  for (Block& block : blocks)
    for (auto& barrier : block.barriers) pthread_barrier_destroy(&barrier);
}

}  // namespace emulated

bool __syncthreads_and(bool vote) {
  using namespace emulated;
  ptx::flush();
  Block& block = blocks[blockIdx.x];
  turn ^= 1;
  block.votes[turn][threadIdx.x] = vote;
  pthread_barrier_wait(&block.barriers[turn]);
  for (unsigned i = 0; i < threads_each; ++i) vote &= block.votes[turn][i];
  return vote;
}

void __syncthreads() { __syncthreads_and(true); }
