// y = 2x from pinned memory to pinned memory. Chunks take turns on three streams, so that one goes
// up while another is computed and a third comes down.

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>

#define TRY(call) \
  if (cudaError_t error = (call); error != cudaSuccess) return cudaGetErrorString(error)

namespace {

constexpr int lanes = 3;
constexpr size_t longest_chunk = (128 << 20) / sizeof(float);
constexpr unsigned block = 256;

cudaStream_t streams[lanes];
float* buffers[lanes];

__global__ void twice(float4* values, size_t count) {
  size_t at = blockIdx.x * size_t{block} + threadIdx.x;
  if (at >= count) return;
  float4 v = values[at];
  values[at] = make_float4(2 * v.x, 2 * v.y, 2 * v.z, 2 * v.w);
}

}  // namespace

// Both return an error's text, or null.

extern "C" const char* start() {
  for (int lane = 0; lane < lanes; ++lane) {
    TRY(cudaStreamCreateWithFlags(&streams[lane], cudaStreamNonBlocking));
    TRY(cudaMalloc(&buffers[lane], longest_chunk * sizeof(float)));
  }
  return nullptr;
}

extern "C" const char* run(const float* x, float* y, size_t length, size_t chunk) {
  if (chunk == 0 || chunk > longest_chunk) return "a chunk must be of 1 element to 128 MiB";
  for (size_t at = 0; at < length; at += chunk) {
    size_t lane = at / chunk % lanes, count = std::min(chunk, length - at);
    size_t bytes = count * sizeof(float), vectors = (count + 3) / 4;
    TRY(cudaMemcpyAsync(buffers[lane], x + at, bytes, cudaMemcpyHostToDevice, streams[lane]));
    twice<<<(vectors + block - 1) / block, block, 0, streams[lane]>>>(
        reinterpret_cast<float4*>(buffers[lane]), vectors);
    TRY(cudaGetLastError());
    TRY(cudaMemcpyAsync(y + at, buffers[lane], bytes, cudaMemcpyDeviceToHost, streams[lane]));
  }
  for (cudaStream_t stream : streams) TRY(cudaStreamSynchronize(stream));
  return nullptr;
}
