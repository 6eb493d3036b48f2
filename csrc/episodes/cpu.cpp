// classify_episodes: threads take whole episodes, so results do not depend on their number.
#include <limits>

#include "common/threads.h"
#include "episodes/cpu_active_set_svm.h"
#include "episodes/cpu_inner_products.h"
#include "kernels.h"

namespace univfast::UNIVFAST_BACKEND {
namespace {

constexpr int64_t kEpisodesPerTask = 4;

enum Method { kPrototypes, kNeighbors, kSvms };

struct Geometry {
  double square, share;
};

struct Episode {
  Rows support, queries;
  const int64_t* labels;
  int64_t* predictions;
};

// One thread's classifiers and their scratch memory.
template <class T, class Items>
class Classifiers {
 public:
  Classifiers(const Array& values, const Geometry* geometry, int64_t shots, int64_t queries,
              int64_t ways, Method method)
      : items_(values, ways),
        geometry_(geometry),
        shots_(shots),
        queries_(queries),
        ways_(ways),
        svm_(method == kSvms ? shots : 0),
        matrix_(method == kSvms ? shots * shots : 0),
        weights_(ways * shots),
        table_((method == kPrototypes ? ways : shots) * (shots + queries)),
        votes_(ways * queries),
        highest_(queries),
        winners_(queries) {}

  // The nearest mean c has the highest c.q - c.c / 2, and c.c is the mean of c.x over its items.
  void by_prototypes(const Episode& episode) {
    std::fill(weights_.begin(), weights_.end(), 0);
    for (int64_t i = 0; i < shots_; ++i) {
      const int64_t label = episode.labels[i];
      weights_[label * shots_ + i] =
          T(1) / std::count(episode.labels, episode.labels + shots_, label);
    }
    both_.assign(episode.support.begin(), episode.support.end());
    both_.insert(both_.end(), episode.queries.begin(), episode.queries.end());
    items_.mixed(weights_.data(), episode.support, both_, table_.data());
    for (int64_t c = 0; c < ways_; ++c) {
      const T* products = &table_[c * both_.size()];
      T square = 0;
      for (int64_t i = 0; i < shots_; ++i) square += weights_[c * shots_ + i] * products[i];
      for (int64_t j = 0; j < queries_; ++j)
        votes_[c * queries_ + j] = products[shots_ + j] - square / 2;
    }
    predict(episode);
  }

  void by_neighbors(const Episode& episode, int64_t k) {
    items_.products(episode.support, episode.queries, table_.data());
    for (int64_t i = 0; i < shots_; ++i) {
      const T half_square = geometry_[episode.support[i]].square / 2;
      for (int64_t j = 0; j < queries_; ++j) table_[i * queries_ + j] -= half_square;
    }
    std::fill(votes_.begin(), votes_.end(), 0);
    while (k--) {
      find_winners(table_.data(), shots_);
      for (int64_t j = 0; j < queries_; ++j) {
        votes_[episode.labels[winners_[j]] * queries_ + j] += 1;
        table_[winners_[j] * queries_ + j] = -std::numeric_limits<T>::infinity();
      }
    }
    predict(episode);
  }

  void by_svms(const Episode& episode, double C) {
    const auto share = [&](Rows rows, int64_t i) { return geometry_[rows[i]].share; };
    const double ridge = 0.5 / C;
    items_.upper_products(episode.support, table_.data());
    for (int64_t i = 0; i < shots_; ++i) {
      for (int64_t j = i; j < shots_; ++j) {
        matrix_[i * shots_ + j] = matrix_[j * shots_ + i] =
            table_[i * shots_ + j] + share(episode.support, i) + share(episode.support, j);
      }
      matrix_[i * shots_ + i] += ridge;
    }
    for (int64_t c = 0; c < ways_; ++c) {
      const int lane = c % kLanes<double>;
      if (lane == 0 && !svm_.solve(matrix_.data(), ridge, episode.labels, c, ways_)) {
        std::fill_n(episode.predictions, queries_, -1);
        return;
      }
      double total = 0, constant = 0;
      for (int64_t i = 0; i < shots_; ++i) {
        const double dual = svm_.dual(i, lane);
        weights_[c * shots_ + i] = dual;
        total += dual;
        constant += dual * share(episode.support, i);
      }
      for (int64_t j = 0; j < queries_; ++j) {
        votes_[c * queries_ + j] = constant + total * share(episode.queries, j);
      }
    }
    items_.mixed(weights_.data(), episode.support, episode.queries, table_.data());
    for (size_t at = 0; at < votes_.size(); ++at) votes_[at] += table_[at];
    predict(episode);
  }

 private:
  void predict(const Episode& episode) {
    find_winners(votes_.data(), ways_);
    std::copy(winners_.begin(), winners_.end(), episode.predictions);
  }

  // For each query's column, the first row that holds its maximum.
  void find_winners(const T* table, int64_t rows) {
    T* const highest = highest_.data();
    IntegerLike<T>* const winners = winners_.data();
    std::copy_n(table, queries_, highest);
    std::fill_n(winners, queries_, 0);
    for (int64_t i = 1, width = queries_; i < rows; ++i) {
      for (int64_t j = 0; j < width; ++j) {
        const T value = table[i * width + j];
        winners[j] = value > highest[j] ? IntegerLike<T>(i) : winners[j];
        highest[j] = std::max(highest[j], value);
      }
    }
  }

  Items items_;
  const Geometry* geometry_;
  int64_t shots_, queries_, ways_;  // the first two count all classes together
  ActiveSetSvm svm_;
  std::vector<double> matrix_;
  std::vector<T> weights_, table_, votes_, highest_;
  std::vector<IntegerLike<T>> winners_;
  std::vector<int64_t> both_;
};

}  // namespace

void classify_episodes(Context& context, const Array& values, bool gram, const Array& geometry,
                       const Array& support, const Array& labels, const Array& queries,
                       int64_t ways, int classifier, int64_t k, double C,
                       const Array& predictions) {
  const int64_t count = support.rows(), S = support.columns(), Q = queries.columns();
  const Method method = static_cast<Method>(classifier);
  const auto work = [&]<class T, class Items>(Tasks& tasks) {
    Classifiers<T, Items> classifiers(values, geometry.data<Geometry>(), S, Q, ways, method);
    for (int64_t task; tasks.next(task);) {
      const int64_t first = task * kEpisodesPerTask;
      for (int64_t e = first; e < std::min(first + kEpisodesPerTask, count); ++e) {
        const Episode episode{Rows(support.data<int64_t>() + e * S, S),
                              Rows(queries.data<int64_t>() + e * Q, Q),
                              labels.data<int64_t>() + e * S, predictions.data<int64_t>() + e * Q};
        if (method == kPrototypes) classifiers.by_prototypes(episode);
        if (method == kNeighbors) classifiers.by_neighbors(episode, k);
        if (method == kSvms) classifiers.by_svms(episode, C);
      }
    }
  };
  const auto typed = [&]<class T>(Tasks& tasks, T) {
    gram ? work.operator()<T, GramProducts<T>>(tasks)
         : work.operator()<T, FeatureProducts<T>>(tasks);
  };
  share_tasks(context.threads, ceil_div(count, kEpisodesPerTask), [&](Tasks& tasks) {
    values.dtype == Dtype::float64 ? typed(tasks, 0.0) : typed(tasks, 0.0f);
  });
}

}  // namespace univfast::UNIVFAST_BACKEND
