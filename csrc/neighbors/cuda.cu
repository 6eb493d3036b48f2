// knn and rectify. A tensor-core product screens a bounded block of queries at a time; one launch
// then selects, measures the shortlist exactly, and writes the neighbours or their vote.
#include "kernels.h"
#include "neighbors/cuda_search.cuh"
#include "neighbors/vote.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int64_t kMaxUnscreenedQueries = 4;  // these cost less than preparing the bank

struct WriteNeighbors {
  float* distances;
  int64_t* indices;
  bool similarities;

  __device__ void operator()(int64_t query, const Candidate* nearest, int k) const {
    for (int i = team_thread(); i < k; i += team_threads()) {
      const float distance = distance_of(nearest[i]);
      distances[query * k + i] = similarities ? 0 - distance : distance;
      indices[query * k + i] = nearest[i].index;
    }
  }
};

struct WriteVote {
  int size, classes;
  VoteSettings<float> shared_settings;
  const float *row_settings, *scores, *soft_labels;
  const int64_t* labels;
  float* rectified;

  __device__ void operator()(int64_t query, Candidate* nearest) const {
    const VoteSettings<float> settings = shared_settings.of_row(row_settings, query, size);
    const int voters = static_cast<int>(settings.k);
    const float share = settings.alpha / to_ballots(settings, nearest);
    const Candidate* ballots = nearest;

    float* out = rectified + query * classes;
    for (int label = team_thread(); label < classes; label += team_threads()) {
      float votes = 0;
      for (int i = 0; soft_labels && i < voters; ++i) {
        votes += ballots[i].score * soft_labels[int64_t{ballots[i].index} * classes + label];
      }
      out[label] = (1 - settings.alpha) * scores[query * classes + label] + share * votes;
    }
    if (soft_labels) return;
    __syncthreads();
    // A class's first voter adds up all its votes, so the order of the sum is fixed.
    for (int i = team_thread(); i < voters; i += team_threads()) {
      float votes = 0;
      bool first = true;
      for (int other = 0; other < voters; ++other) {
        if (ballots[other].index != ballots[i].index) continue;
        first &= other >= i;
        votes += ballots[other].score;
      }
      if (first) out[ballots[i].index] += share * votes;
    }
  }

  // Turns each neighbour into its weight and its label, or its row of the soft labels. Returns the
  // weights' sum, which is NaN if the settings or a label are out of range.
  __device__ float to_ballots(const VoteSettings<float>& settings, Candidate* nearest) const {
    if (settings.k == 0) return NAN;
    const float least = distance_of(nearest[0]), most = distance_of(nearest[settings.k - 1]);
    __syncthreads();
    float sum = 0;
    for (int i = team_thread(); i < settings.k; i += team_threads()) {
      Candidate ballot{settings.weight(distance_of(nearest[i]), least, most), nearest[i].index};
      if (labels) {
        const int64_t label = labels[ballot.index];
        const bool known = label >= 0 && label < classes;
        ballot = known ? Candidate{ballot.score, static_cast<uint32_t>(label)} : Candidate{NAN, 0};
      }
      nearest[i] = ballot;
      sum += ballot.score;
    }
    return team_sum(sum);  // its barriers also publish the ballots
  }
};

// One or the other, chosen at run time because the search before it is long to compile.
struct Write {
  int k;
  WriteNeighbors neighbors;
  WriteVote vote;
};

template <class T>
__global__ void measure_all(Search<T> search, int queries, float* __restrict__ table) {
  if (job() >= search.size) return;
  for (int query = 0; query < queries; ++query) {
    const Candidate measured = search.measure(query, job());
    if (lane() == 0) table[int64_t{query} * search.table_stride + job()] = measured.score;
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxSelectingWarps* kWarp, 2)
    search_rows(Search<T> search, int64_t first_query, Write write) {
  Candidate* nearest = search.nearest(job(), write.k);
  if (write.vote.rectified) return write.vote(first_query + job(), nearest);
  write.neighbors(first_query + job(), nearest, write.k);
}

template <class T>
void search_bank(const Gpu& gpu, const Array& queries, const Array& bank, Metric metric,
                 const Write& write) {
  Context& context = gpu.context;
  const int size = checked_size("the bank's size", bank.rows());
  const int dim = checked_size("the length of a key", bank.columns());
  const int64_t count = queries.rows();
  const int stride = round_up(size, 8), padded = round_up(dim, 16);  // as tensor cores want
  const int64_t blocks =
      ceil_div(count, std::max<int64_t>(1, gpu.table_elements() / (stride + padded)));
  const int block = static_cast<int>(ceil_div(count, blocks));
  const Array table = context.allocate(Dtype::float32, block, stride);
  Search<T> search{nullptr, bank.data<T>(), size, dim, table.data<float>(), stride};
  search.products = metric != Metric::l2;
  float* const factors = metric == Metric::cosine ? context.scratch<float>(size + count) : nullptr;
  if (factors) {
    gpu.launch(find_inverse_lengths<T>, warp_per_job(size), search.bank, size, dim, factors);
    gpu.launch(find_inverse_lengths<T>, warp_per_job(count), queries.data<T>(), count, dim,
               factors + size);
    search.bank_factors = factors;
  }

  const auto for_each_block = [&](auto fill_table) {
    for (int64_t first = 0; first < count; first += block) {
      const int rows = static_cast<int>(std::min<int64_t>(block, count - first));
      search.queries = queries.data<T>() + first * dim;
      if (factors) search.query_factors = factors + size + first;
      fill_table(rows);
      gpu.launch(search_rows<T>,
                 selection_launch(gpu, rows, size, search.shortlist_size(write.k), 2), search,
                 first, write);
    }
  };
  if (count <= kMaxUnscreenedQueries) {
    return for_each_block([&](int rows) {
      gpu.launch(measure_all<T>, warp_per_job(size), search, rows, table.data<float>());
    });
  }

  // Rows past the end of either side stay unset; nothing reads their products.
  const Array bank_directions = context.allocate(Dtype::float16, stride, padded);
  const Array query_directions = context.allocate(Dtype::float16, block, padded);
  float* centre = context.scratch<float>(int64_t{padded} + stride + block);
  float *bank_norms = centre + padded, *query_norms = bank_norms + stride;
  search.bank_norms = bank_norms, search.query_norms = query_norms;
  if (search.products) centre = nullptr;
  if (centre) gpu.launch(find_centre<T>, warp_per_job(dim), search.bank, size, dim, centre);
  gpu.launch(split_into_directions<T>, warp_per_job(size), search.bank, size, dim, centre,
             search.bank_factors, padded, bank_directions.data<Half>(), bank_norms);
  for_each_block([&](int rows) {
    gpu.launch(split_into_directions<T>, warp_per_job(rows), search.queries, rows, dim, centre,
               search.query_factors, padded, query_directions.data<Half>(), query_norms);
    context.multiply(query_directions, bank_directions, table);
  });
}

}  // namespace

void knn(Context& context, const Array& queries, const Array& bank, int metric, const Array&,
         const Array& distances, const Array& indices) {
  const Gpu gpu(context);
  const Write write{
      static_cast<int>(indices.columns()),
      {distances.data<float>(), indices.data<int64_t>(), Metric(metric) != Metric::l2},
      {}};
  dispatch<false>(bank.dtype,
                  [&]<class T>() { search_bank<T>(gpu, queries, bank, Metric(metric), write); });
}

void rectify(Context& context, const Array& scores, const Array& keys, const Array& bank,
             const Array& labels, int64_t k, double alpha, double bandwidth, const Array& settings,
             const Array& rectified) {
  const Gpu gpu(context);
  const bool hard = labels.dtype == Dtype::int64;
  const WriteVote vote{
      .size = checked_size("the bank's size", bank.rows()),
      .classes = checked_size("the number of classes", scores.columns()),
      .shared_settings = {k, static_cast<float>(alpha), static_cast<float>(bandwidth)},
      .row_settings = settings.data<float>(),
      .scores = scores.data<float>(),
      .soft_labels = hard ? nullptr : labels.data<float>(),
      .labels = hard ? labels.data<int64_t>() : nullptr,
      .rectified = rectified.data<float>()};
  const Write write{static_cast<int>(k), {}, vote};
  dispatch<false>(bank.dtype,
                  [&]<class T>() { search_bank<T>(gpu, keys, bank, Metric::l2, write); });
}

}  // namespace univfast::UNIVFAST_BACKEND
