// One query's exact nearest neighbours, found by a team of warps from its row of a table.
#pragma once

#include "neighbors/cuda_bounds.cuh"
#include "topk/cuda_warp_select.cuh"

namespace univfast::UNIVFAST_BACKEND {

__device__ __forceinline__ float distance_of(Candidate neighbor) {
  return reversed(neighbor.score);
}

// By the whole warp, always in the same order: this defines the result.
template <class T>
__device__ __forceinline__ float squared_distance(const T* query, const T* row, int dim) {
  float sum = 0;
#pragma unroll 4
  for (int first = 4 * lane(); first < dim; first += 4 * kWarp) {
    const Quad<float> left = load_quad(query, first, dim), right = load_quad(row, first, dim);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(left[i] - right[i], left[i] - right[i], sum);
  }
  return lane_sum(sum);
}

template <class T>
__device__ __forceinline__ float inner_product(const T* query, float query_factor, const T* row,
                                               float row_factor, int dim) {
  float sum = 0;
#pragma unroll 2
  for (int first = 4 * lane(); first < dim; first += 4 * kWarp) {
    const Quad<float> left = load_quad(query, first, dim), right = load_quad(row, first, dim);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = fmaf(left[i] * query_factor, right[i] * row_factor, sum);
  }
  return lane_sum(sum);
}

// Some of the queries, and their table against the bank. It holds cosines if there are norms, and
// exact distances, reversed, if not.
template <class T>
struct Search {
  const T *queries, *bank;
  int size, dim;
  const float* table;
  int table_stride;
  const float *query_norms = nullptr, *bank_norms = nullptr;
  bool products = false;  // whether a distance is minus an inner product
  const float *query_factors = nullptr, *bank_factors = nullptr;  // for the cosine

  // A few more than k nearly always hold the k nearest, and prove that they do.
  UNIVFAST_INLINE int shortlist_size(int k) const {
    const int wanted = bank_norms ? k + k / 8 + 4 : k;
    return wanted < size ? wanted : size;
  }

  // Returns the k nearest to query `row`, nearest first, in shared memory.
  __device__ Candidate* nearest(int64_t row, int k) const {
    const int listed = shortlist_size(k);
    const DistanceBound bound(bank_norms ? query_norms[row] : 0, dim, products);
    WarpSelect<16> selector(listed);
    for_each_coarse_tile(row, bound, [&](const Tile& tile) { selector.offer(tile); });
    const Candidate last = selector.finish(listed)[listed - 1];
    CandidateList& list = selector.list;
    Candidate* best = list.team_items();
    if (!bank_norms) return best;

    __syncthreads();
    for (int i = team_warp(); i < listed; i += team_warps()) {
      const Candidate measured = measure(row, best[i].index);
      __syncwarp();
      if (lane() == 0) best[i] = measured;
    }
    __syncthreads();
    list.size = team_warp() == 0 ? listed : 0;
    if (team_warp() == 0) list.keep_best(k);
    __syncthreads();
    const Candidate kth = best[k - 1];
    if (listed == size || bound.least_distance(last.score) > distance_of(kth)) return best;

    __syncthreads();
    for_each_coarse_tile(row, bound, [&](const Tile& tile) {
      uint32_t open = 0;  // the lane's scores that are off the shortlist, yet could be near enough
#pragma unroll
      for (int i = 0; i < 4 * Tile::kQuads; ++i) {
        const int index = tile.column_of(i);
        const Candidate candidate{tile.quads[i / 4][i % 4], static_cast<uint32_t>(index)};
        const bool too_far = bound.least_distance(candidate.score) > distance_of(kth);
        open |= (index < size && !too_far && rank_of(candidate) < rank_of(last)) << i;
      }
      while (const uint32_t waiting = __ballot_sync(kAllLanes, open != 0)) {
        const int owner = __ffs(waiting) - 1, i = max(__ffs(open) - 1, 0);
        const int index = __shfl_sync(kAllLanes, tile.column_of(i), owner);
        if (lane() == owner) open &= open - 1;
        const Candidate measured = measure(row, index);
        list.add(lane() == 0 && rank_of(measured) > rank_of(kth), measured, k);
      }
    });
    list.merge_team(k);
    return best;
  }

  __device__ Candidate measure(int64_t row, uint32_t index) const {
    const T *query = queries + row * dim, *theirs = bank + int64_t{index} * dim;
    if (!products) return {reversed(squared_distance(query, theirs, dim)), index};
    const float own_factor = bank_factors ? query_factors[row] : 1;
    const float their_factor = bank_factors ? bank_factors[index] : 1;
    return {reversed(-inner_product(query, own_factor, theirs, their_factor, dim)), index};
  }

 private:
  template <class Visit>
  __device__ void for_each_coarse_tile(int64_t row, const DistanceBound& bound, Visit visit) const {
    for_each_tile(table + row * table_stride, size, [&](Tile& tile) {
      if (bank_norms) {
        const Tile norms(bank_norms, tile.start, size);
#pragma unroll
        for (int i = 0; i < 4 * Tile::kQuads; ++i) {
          float& score = tile.quads[i / 4][i % 4];
          if (score > -INFINITY) score = bound.coarse_score(score, norms.quads[i / 4][i % 4]);
        }
      }
      visit(tile);
    });
  }
};

}  // namespace univfast::UNIVFAST_BACKEND
