// A warp's list of the best scores so far, in shared memory.
#pragma once

#include "common/cuda_warp.cuh"
#include "topk/ranking.h"

namespace univfast::UNIVFAST_BACKEND {

struct alignas(8) Candidate {
  float score;
  uint32_t index;
};

// Higher ranks come first in the result. No two candidates share one, and none has rank 0.
using Rank = unsigned long long;

__device__ __forceinline__ Rank rank_of(Candidate candidate) {
  return Rank{rank_key(candidate.score)} << 32 | ~candidate.index;
}

__device__ __forceinline__ Candidate candidate_of(Rank rank) {
  return {score_of_key<float>(rank >> 32), ~static_cast<uint32_t>(rank)};
}

// Turns the ranking round, with NaN last, and is its own inverse. It is minus the score, but one
// step up, which frees the place of -inf.
__device__ __forceinline__ float reversed(float score) {
  if (!(score > -INFINITY)) return score == score ? NAN : -INFINITY;
  return score_of_key<float>(rank_key(-score) + 1) + 0.f;
}

// For a handful of candidates, each goes after as many as outrank it.
__device__ __forceinline__ void sort_by_counting(Candidate* items, int size) {
  const Candidate own = lane() < size ? items[lane()] : Candidate{};
  const Rank rank = rank_of(own);
  int place = 0;
#pragma unroll 1
  for (int other = 0; other < size; ++other) place += __shfl_sync(kAllLanes, rank, other) > rank;
  __syncwarp();
  if (lane() < size) items[place] = own;
}

// A bitonic network in registers, for up to 32 * kOwn candidates. A lane holds kOwn neighbouring
// places, so the most frequent exchanges need no shuffle.
template <int kOwn>
__device__ __forceinline__ void sort_in_registers(Candidate* items, int size) {
  Rank ranks[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    ranks[i] = i * kWarp + lane() < size ? rank_of(items[i * kWarp + lane()]) : 0;
  }
  __syncwarp();
#pragma unroll
  for (int run = 2; run <= kOwn * kWarp; run *= 2) {
#pragma unroll
    for (int distance = run / 2; distance > 0; distance /= 2) {
      const int partner = distance == run / 2 ? run - 1 : distance;  // as a mask on the place
      Rank others[kOwn];
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        others[i] = ranks[i ^ partner % kOwn];
        if (distance >= kOwn) others[i] = __shfl_xor_sync(kAllLanes, others[i], partner / kOwn);
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        const bool earlier = ((distance < kOwn ? i : lane() * kOwn) & distance) == 0;
        if ((ranks[i] < others[i]) == earlier) ranks[i] = others[i];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (lane() * kOwn + i < size) items[lane() * kOwn + i] = candidate_of(ranks[i]);
  }
}

// The same network for any size, in place. It is slower, but needs so few registers that it can
// interrupt a pass over a row.
__device__ __forceinline__ void sort_in_memory(Candidate* items, int size) {
  for (int run = 2; run < 2 * size; run *= 2) {
    for (int distance = run / 2; distance > 0; distance /= 2) {
#pragma unroll 1
      for (int pair = lane(); pair < size; pair += kWarp) {
        const int first = 2 * pair - (pair & (distance - 1));
        const int second = first ^ (distance == run / 2 ? run - 1 : distance);
        if (first >= size) break;
        if (second >= size) continue;
        const Candidate left = items[first], right = items[second];
        if (rank_of(left) < rank_of(right)) items[first] = right, items[second] = left;
      }
      __syncwarp();
    }
  }
}

class CandidateList {
 public:
  // After make_room(k) there is room for a quad from every lane.
  UNIVFAST_INLINE static int capacity_for(int k) { return k <= 128 ? 256 : 2 * k; }

  __device__ explicit CandidateList(int k)
      : capacity(capacity_for(k)), start_(block_warp() * capacity) {}

  const int capacity;
  int size = 0;

  __device__ Candidate* items() const { return dynamic_shared<Candidate>() + start_; }

  // The list of the team's first warp.
  __device__ Candidate* team_items() const { return items() - team_warp() * capacity; }

  // Sorts the list, and cuts it at k. A barrier must come before it is read.
  __device__ void keep_best(int k) {
    __syncwarp();
    if (size <= 12) {
      sort_by_counting(items(), size);
    } else if (size <= kWarp) {
      sort_in_registers<1>(items(), size);
    } else if (size <= 2 * kWarp) {
      sort_in_registers<2>(items(), size);
    } else if (size <= 4 * kWarp) {
      sort_in_registers<4>(items(), size);
    } else if (size <= 8 * kWarp) {
      sort_in_registers<8>(items(), size);
    } else {
      sort_in_memory(items(), size);
    }
    size = min(size, k);
  }

  // The same, for the rare list that overflows.
  __device__ void make_room(int k) {
    __syncwarp();
    sort_in_memory(items(), size);
    size = min(size, k);
  }

  // Each lane may add one candidate; only the k best are sure to stay.
  __device__ void add(bool wanted, Candidate candidate, int k) {
    if (size + kWarp > capacity) make_room(k);
    const int slot = claim_slot(wanted, size);
    if (wanted) items()[slot] = candidate;
  }

  __device__ void drop_below(float threshold) {
    int kept = 0;
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < size; first += kWarp) {
      const bool present = first + lane() < size;
      const Candidate candidate = present ? items()[first + lane()] : Candidate{};
      const bool stays = present && !(candidate.score < threshold);
      const int slot = claim_slot(stays, kept);
      __syncwarp();
      if (stays) items()[slot] = candidate;
    }
    size = kept;
  }

  // Leaves the k best of all the team's lists in team_items(), sorted.
  __device__ void merge_team(int k) {
    if (team_warps() > 1) {
      __shared__ int sizes[kWarp];
      if (lane() == 0) sizes[team_warp()] = size;
      __syncthreads();
      for (int warp = 1; team_warp() == 0 && warp < team_warps(); ++warp) {
        const Candidate* theirs = items() + warp * capacity;
        for (int first = 0; first < sizes[warp]; first += kWarp) {
          const bool present = first + lane() < sizes[warp];
          add(present, present ? theirs[first + lane()] : Candidate{}, k);
        }
      }
    }
    if (team_warp() == 0) keep_best(k);
    sync_team();
  }

 private:
  const int start_;
};

}  // namespace univfast::UNIVFAST_BACKEND
