// pageable-copy, in CUDA C++: a batch of matrix products on four streams, and still no overlap.
// With --fixed the memory comes from cudaMallocHost instead of malloc.
//
//   nvcc -O2 -arch=native matrix_product.cu -o product
//   nsys profile --trace=cuda --export=sqlite -o product ./product
//   gapless explain product.sqlite

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>

constexpr int kBatch = 24, kSide = 2048, kStreams = 4, kTile = 16;
constexpr size_t kElements = size_t(kSide) * kSide, kBytes = kElements * sizeof(float);

__global__ void product(const float* a, const float* b, float* c) {
  __shared__ float rows[kTile][kTile], columns[kTile][kTile];
  int x = threadIdx.x, y = threadIdx.y;
  int row = blockIdx.y * kTile + y, column = blockIdx.x * kTile + x;
  float sum = 0;
  for (int tile = 0; tile < kSide; tile += kTile) {
    rows[y][x] = a[row * kSide + tile + x];
    columns[y][x] = b[(tile + y) * kSide + column];
    __syncthreads();
    for (int k = 0; k < kTile; ++k) sum += rows[y][k] * columns[k][x];
    __syncthreads();
  }
  c[row * kSide + column] = sum;
}

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorString(status));
  std::exit(1);
}

float* matrices(bool pinned, float value) {
  float* memory = nullptr;
  if (pinned) {
    check(cudaMallocHost(&memory, kBatch * kBytes));
  } else {
    memory = static_cast<float*>(std::malloc(kBatch * kBytes));
  }
  std::fill_n(memory, kBatch * kElements, value);
  return memory;
}

struct Lane {
  Lane() {
    check(cudaStreamCreate(&stream));
    for (float** block : {&a, &b, &c}) check(cudaMalloc(block, kBytes));
  }
  cudaStream_t stream;
  float *a, *b, *c;
};

int main(int count, char** arguments) {
  bool fixed = count > 1 && std::strcmp(arguments[1], "--fixed") == 0;
  float *a = matrices(fixed, 1), *b = matrices(fixed, 2), *c = matrices(fixed, -1);
  Lane lanes[kStreams];
  dim3 grid(kSide / kTile, kSide / kTile), block(kTile, kTile);

  auto started = std::chrono::steady_clock::now();
  for (int i = 0; i < kBatch; ++i) {
    Lane& lane = lanes[i % kStreams];
    size_t at = i * kElements;
    check(cudaMemcpyAsync(lane.a, a + at, kBytes, cudaMemcpyHostToDevice, lane.stream));
    check(cudaMemcpyAsync(lane.b, b + at, kBytes, cudaMemcpyHostToDevice, lane.stream));
    product<<<grid, block, 0, lane.stream>>>(lane.a, lane.b, lane.c);
    check(cudaMemcpyAsync(c + at, lane.c, kBytes, cudaMemcpyDeviceToHost, lane.stream));
  }
  check(cudaDeviceSynchronize());
  std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - started;

  std::printf("%.1f ms\n", taken.count());
  return std::all_of(c, c + kBatch * kElements, [](float x) { return x == 2 * kSide; }) ? 0 : 1;
}
