// Selects the k best of a row in one pass, by one warp or by a team of them.
//
// Each lane keeps a few running maxima over disjoint parts of the row. The k-th largest of those
// is a threshold under the k-th best score, and so close to it that little more than k scores ever
// need sorting.
#pragma once

#include "common/cuda_launch.cuh"
#include "topk/cuda_candidates.cuh"

namespace univfast::UNIVFAST_BACKEND {

// A lane's share of 512 neighbouring scores. Past the row's end they are -inf, and lose every tie.
struct Tile {
  static constexpr int kQuads = 4, kQuadStride = 4 * kWarp, kSize = kQuads * kQuadStride;

  Quad<float> quads[kQuads];
  int start;

  __device__ int column(int quad) const { return start + quad * kQuadStride + 4 * lane(); }

  __device__ int column_of(int i) const { return column(i >> 2) + (i & 3); }

  // Score i, for an i known only at run time: registers cannot be indexed.
  __device__ float pick(int i) const {
    const auto one_of = [](int bits, float first, float second, float third, float fourth) {
      const float low = bits & 1 ? second : first, high = bits & 1 ? fourth : third;
      return bits & 2 ? high : low;
    };
    const auto in = [&](int q) {
      return one_of(i, quads[q][0], quads[q][1], quads[q][2], quads[q][3]);
    };
    return one_of(i >> 2, in(0), in(1), in(2), in(3));
  }

  // Bit i is set if score i is NaN or reaches `bound`.
  __device__ uint32_t not_below(float bound) const {
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      if (!(quads[i / 4][i % 4] < bound)) bits |= 1 << i;
    }
    return bits;
  }

  __device__ void reverse(int columns) {
#pragma unroll
    for (int i = 0; i < 4 * kQuads; ++i) {
      if (column_of(i) < columns) quads[i / 4][i % 4] = reversed(quads[i / 4][i % 4]);
    }
  }

  template <class T>
  __device__ Tile(const T* row, int start, int columns, int64_t stride = 1) : start(start) {
    if (stride != 1) {
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        quads[i / 4][i % 4] =
            column_of(i) < columns ? widen(row[column_of(i) * stride]) : -INFINITY;
      }
    } else if (start + kSize <= columns && is_quad_aligned(row)) {
      // Without branches between them, the loads are all in flight together.
#pragma unroll
      for (int q = 0; q < kQuads; ++q) quads[q] = quad_at(row + column(q));
    } else if (columns % 4 == 0 && is_quad_aligned(row)) {
#pragma unroll
      for (int q = 0; q < kQuads; ++q) {
        quads[q] = column(q) < columns ? quad_at(row + column(q)) : uniform_quad(-INFINITY);
      }
    } else {
#pragma unroll
      for (int q = 0; q < kQuads; ++q) quads[q] = load_quad(row, column(q), columns, -INFINITY);
    }
  }
};

// Calls `visit(Tile&)` on this warp's tiles of a row, from left to right.
template <class T, class Visit>
__device__ __forceinline__ void for_each_tile(const T* row, int columns, Visit visit,
                                              int64_t stride = 1) {
  for (int start = team_warp() * Tile::kSize; start < columns;
       start += team_warps() * Tile::kSize) {
    Tile tile(row, start, columns, stride);
    visit(tile);
  }
}

template <int kMaxima>
class WarpSelect {
 public:
  __device__ explicit WarpSelect(int k) : list(k), k_(k) {
#pragma unroll
    for (int i = 0; i < kMaxima; ++i) maxima_[i] = -INFINITY;
  }

  CandidateList list;

  __device__ void offer(const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 4 * Tile::kQuads; ++i) {
      maxima_[i % kMaxima] = fmaxf(maxima_[i % kMaxima], tile.quads[i / 4][i % 4]);
    }
    if (entry_ > -INFINITY && admit(tile, tile.not_below(entry_))) return;
    raise_threshold(threshold_under(k_));
    if (!admit(tile, tile.not_below(entry_))) admit_by_quads(tile);
    shut_out_ties();
  }

  // The row's largest score that is not NaN.
  __device__ float largest() const {
    return across_warps(score_of_key<float>(largest_key()), Larger{});
  }

  // Returns the row's `count` best, sorted, where count <= k.
  __device__ const Candidate* finish(int count) {
    if (team_warps() > 1) {
      const float threshold = threshold_under(ceil_div(count, team_warps()));
      list.drop_below(-across_warps(-threshold, Larger{}));
    } else if (list.size > kWarp) {
      list.drop_below(threshold_under(count));
    }
    list.merge_team(count);
    return list.team_items();
  }

 private:
  // Adds the scores whose bits are set to the list, unless they do not fit.
  __device__ bool admit(const Tile& tile, uint32_t bits) {
    const int total = warp_count(__popc(bits));
    if (total == 0) return true;
    if (list.size + total > list.capacity) return false;
    for (int slot = list.size + sum_before(__popc(bits)); bits != 0; ++slot) {
      const int i = 31 - __clz(bits);
      list.items()[slot] = {tile.pick(i), static_cast<uint32_t>(tile.column_of(i))};
      bits ^= 1 << i;
    }
    list.size += total;
    return true;
  }

  // For a tile with more ties at the threshold than fit: the earliest of them will do.
  __device__ void admit_by_quads(const Tile& tile) {
    for (int quad = 0; quad < Tile::kQuads;) {
      shut_out_ties();
      if (admit(tile, tile.not_below(entry_) & 0xf << 4 * quad)) {
        ++quad;
      } else {
        list.make_room(k_);
        require_more_than(list.items()[k_ - 1].score);
      }
    }
  }

  // Once k scores reach the threshold, a later one that only ties with it has lost.
  __device__ void shut_out_ties() {
    if (list.size >= k_) require_more_than(threshold_);
  }

  __device__ void require_more_than(float score) {
    entry_ = fmaxf(entry_, score_of_key<float>(rank_key(score) + 1));
  }

  __device__ void raise_threshold(float threshold) {
    threshold_ = threshold;
    entry_ = fmaxf(entry_, threshold);
    list.drop_below(threshold);
  }

  __device__ uint32_t largest_key() const {
    float largest = maxima_[0];
#pragma unroll
    for (int i = 1; i < kMaxima; ++i) largest = fmaxf(largest, maxima_[i]);
    return warp_max(rank_key(largest));
  }

  // A score that at least `count` of the maxima reach, and not many more; -inf if there is none.
  __device__ float threshold_under(int count) const {
    if constexpr (kMaxima == 1) {
      uint32_t own = rank_key(maxima_[0]), key = rank_key(INFINITY);
      for (int found = 0; found < count;) {
        key = warp_max(own);
        found += __popc(__ballot_sync(kAllLanes, own == key));
        if (own == key) own = 0;
      }
      return score_of_key<float>(key);
    } else {
      uint32_t low = rank_key(threshold_), high = largest_key();
      while (low < high) {
        const uint32_t middle = high - (high - low) / 2;
        const float trial = score_of_key<float>(middle);
        int own = 0;
#pragma unroll
        for (int i = 0; i < kMaxima; ++i) own += maxima_[i] >= trial;
        const int reached = warp_count(own);
        if (reached < count) {
          high = middle - 1;
        } else {
          low = middle;
          if (reached <= count + count / 8) break;
        }
      }
      return score_of_key<float>(low);
    }
  }

  const int k_;
  float maxima_[kMaxima];
  float threshold_ = -INFINITY;  // k scores so far reach this
  float entry_ = -INFINITY;      // scores below this need not enter the list
};

// Calls `body.operator()<kMaxima>()` with enough maxima for a tight threshold under the k-th best.
template <class Body>
void with_maxima_for(int k, Body&& body) {
  if (k <= 12) return body.template operator()<1>();
  if (k <= 40) return body.template operator()<4>();
  return body.template operator()<16>();
}

constexpr int kMaxSelectingWarps = 8;

// One team for each row, of at least `least_warps`, and one CandidateList for each warp.
inline Launch selection_launch(const Gpu& gpu, int64_t rows, int columns, int k,
                               int least_warps = 1) {
  const size_t list_bytes = CandidateList::capacity_for(k) * sizeof(Candidate);
  const int room = static_cast<int>(std::min<size_t>(64 * 1024, gpu.shared_bytes()) / list_bytes);
  const int most = std::min({kMaxSelectingWarps, columns / (2 * Tile::kSize), room});
  const int warps = std::max(least_warps, warps_per_job(gpu, rows, most));
  return team_per_job(rows, warps, list_bytes, room);
}

}  // namespace univfast::UNIVFAST_BACKEND
