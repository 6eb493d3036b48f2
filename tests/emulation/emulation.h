// The emulated card, as the stand-ins for CUDA's headers and the tests see it.
#pragma once

#include <cstdint>
#include <functional>
#include <set>
#include <source_location>
#include <string>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

namespace emulation {

constexpr int kMultiprocessors = 2;

// Where a barrier stands in the source: the file and the line.
using Site = std::pair<std::string, unsigned>;

// Set by tests.
inline int shared_bytes = 64 * 1024;  // that a block may have
inline bool reversed = false;         // runs blocks, warps and lanes last to first
inline bool capturing = false;        // takes the paths that a CUDA graph takes
inline Site skipped;                  // a barrier to leave out

std::set<Site> take_reached_barriers();

// Returns why the launch failed, or nothing.
std::string run_grid(dim3 grid, dim3 block, size_t bytes, const std::function<void()>& kernel);

// For a running kernel. These are `const` for as long as a thread lives, which saves most calls.
[[gnu::const]] dim3 thread_index();
[[gnu::const]] dim3 block_index();
[[gnu::const]] dim3 block_shape();
[[gnu::const]] void* shared_memory();
dim3 grid_shape();

void barrier(bool whole_block, std::source_location site);
[[noreturn]] void fail(const std::string& reason);

// Waits for the warp, and returns its 32 messages, packed. As on a card, it orders no memory.
constexpr size_t kMostMessageBytes = 48;
const void* exchange(const void* own, size_t bytes);

// collectives.cpp
uint64_t shuffle(uint64_t own, int source);
uint32_t sum_over_warp(uint32_t own);
uint32_t max_over_warp(uint32_t own);
uint4 load_matrices(uint4 row, bool transposed);
void multiply_add(float (&sums)[4], uint4 a, uint32_t b0, uint32_t b1);

// races.cpp
uint32_t add_atomically(uint32_t* sum, uint32_t amount);

}  // namespace emulation
