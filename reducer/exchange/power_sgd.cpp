// PowerSGD (Vogels, Karimireddy and Jaggi, 2019): gradient compression by low-rank approximation,
// with error feedback.
//
// A gradient matrix M is replaced by two thin factors, found by one step of power iteration that
// starts from the last step's. Each factor is linear in M, so ranks can all-reduce the factors in
// its place: two small all-reduces serve a whole model. What the approximation misses stays on its
// rank, and is added to the next step's gradient. That memory belongs to parameters and not to
// buckets, so the layout may change under it.
#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <utility>

#include <lockstep/array/backend/compute.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/cpu/lanes.h>
#include <lockstep/array/cpu/vectorized.h>
#include <lockstep/base/hash.h>
#include <lockstep/base/timeline.h>
#include <lockstep/comm/core/staging.h>
#include <lockstep/reducer/core/exchange.h>

namespace lockstep::detail {
namespace {

// The factors are a few rows each, which GEMM is slow at. These loops make one pass over the
// matrix, a row at a time, and their sums do not depend on the number of threads.

using Floats = std::span<float>;

class FloatRows {
 public:
  explicit FloatRows(const Array& matrix)
      : count(matrix.size(0)), length_(matrix.size(1)), first_(matrix.data<float>()) {}

  Floats operator[](std::int64_t row) const {
    return {first_ + (row * length_), static_cast<std::size_t>(length_)};
  }

  std::int64_t count;

 private:
  std::int64_t length_;
  float* first_;
};

/// With a Real of double, the sum neither overflows nor underflows.
template <class Real>
Real dot_product(Floats a, Floats b) {
  return cpu::fold_in_lanes(std::ssize(a), Real{0}, std::plus<>(),
                            [=](std::int64_t i) { return Real{a[i]} * b[i]; });
}

double length_of(Floats values) { return std::sqrt(dot_product<double>(values, values)); }

void multiply_row(Floats values, double factor) {
  for (float& value : values) value = static_cast<float>(value * factor);
}

/// sum = start + factor * term. `start` may be `sum`.
void add_multiple(Floats sum, Floats start, float factor, Floats term) {
#pragma omp simd
  for (std::size_t i = 0; i < sum.size(); ++i) sum[i] = start[i] + (factor * term[i]);
}

/// Gram-Schmidt. A row that adds no direction becomes zeros, and NaN and infinity spread.
void orthonormalise(FloatRows rows) {
  constexpr double least_remainder = 1e-6;
  for (std::int64_t k = 0; k < rows.count; ++k) {
    const double before = length_of(rows[k]);
    // The second pass removes what rounding left of the first.
    for (int pass = 0; pass < 2; ++pass) {
      for (std::int64_t earlier = 0; earlier < k; ++earlier) {
        const auto along = static_cast<float>(dot_product<double>(rows[k], rows[earlier]));
        add_multiple(rows[k], rows[k], -along, rows[earlier]);
      }
    }
    const double after = length_of(rows[k]);
    multiply_row(rows[k], after <= least_remainder * before ? 0 : 1 / after);
  }
}

/// A random unit vector that is the same on every rank, and that advances no Generator.
void draw_direction(Floats row, std::uint64_t seed) {
  for (std::size_t i = 0; i < row.size(); ++i) {
    row[i] = static_cast<float>(static_cast<std::int32_t>(digest_with(digest_with(seed, i), 0)));
  }
  multiply_row(row, 1 / length_of(row));
}

/// The power iteration for one matrix M on one rank. It finds factors with M ≈ leftᵀ right.
///
/// All arrays are contiguous float32 on "cpu". M is [rows, columns], `left` is [rank, rows] and
/// `right` is [rank, columns].
struct LowRank {
  /// The error starts as 0, and the basis is drawn from the seed alone.
  LowRank(const Shape& matrix, std::int64_t rank, std::uint64_t basis_seed);

  /// Makes `matrix` share * matrix + error, and finds its term of `left`.
  void find_left(const Array& matrix, float share, const Array& left) const;
  /// Makes the summed `left` orthonormal, and finds this rank's term of `right`.
  static void find_right(const Array& matrix, const Array& left, const Array& right);
  /// Keeps what this rank's term misses of `matrix`, and starts the next step from the summed one.
  void learn(const Array& matrix, const Array& left, const Array& own_right,
             const Array& right) const;
  /// matrix = leftᵀ right
  static void expand(const Array& left, const Array& right, const Array& matrix);

  Array error;  ///< The error feedback: what this rank has yet to send.
  Array basis;  ///< The last `right`, with rows of length 1.
  std::uint64_t seed;
};

LowRank::LowRank(const Shape& matrix, std::int64_t rank, std::uint64_t basis_seed)
    : error(Array::zeros(matrix)), basis(Array::empty({rank, matrix[1]})), seed(basis_seed) {
  for (std::int64_t k = 0; k < rank; ++k) draw_direction(FloatRows(basis)[k], digest_with(seed, k));
}

void LowRank::find_left(const Array& matrix, float share, const Array& left) const {
  cpu::vectorized([m = FloatRows(matrix), e = FloatRows(error), b = FloatRows(basis),
                   l = FloatRows(left), share] {
    for (std::int64_t i = 0; i < m.count; ++i) {
      add_multiple(m[i], e[i], share, m[i]);
      for (std::int64_t k = 0; k < l.count; ++k) l[k][i] = dot_product<float>(m[i], b[k]);
    }
  });
}

void LowRank::find_right(const Array& matrix, const Array& left, const Array& right) {
  right.fill_(0);
  cpu::vectorized([m = FloatRows(matrix), l = FloatRows(left), r = FloatRows(right)] {
    orthonormalise(l);
    for (std::int64_t i = 0; i < m.count; ++i) {
      for (std::int64_t k = 0; k < l.count; ++k) add_multiple(r[k], r[k], l[k][i], m[i]);
    }
  });
}

void LowRank::learn(const Array& matrix, const Array& left, const Array& own_right,
                    const Array& right) const {
  cpu::vectorized(
      [m = FloatRows(matrix), e = FloatRows(error), l = FloatRows(left), r = FloatRows(own_right)] {
        for (std::int64_t i = 0; i < m.count; ++i) {
          for (std::int64_t k = 0; k < l.count; ++k) {
            add_multiple(e[i], k == 0 ? m[i] : e[i], -l[k][i], r[k]);
          }
        }
      });
  basis.copy_(right);
  const FloatRows rows(basis);
  for (std::int64_t k = 0; k < rows.count; ++k) {
    // Power iteration never leaves zero, and gradients may be zero for a while.
    const double length = length_of(rows[k]);
    length > 0 ? multiply_row(rows[k], 1 / length) : draw_direction(rows[k], digest_with(seed, k));
  }
}

void LowRank::expand(const Array& left, const Array& right, const Array& matrix) {
  cpu::vectorized([m = FloatRows(matrix), l = FloatRows(left), r = FloatRows(right)] {
    for (std::int64_t i = 0; i < m.count; ++i) {
      std::ranges::fill(m[i], 0.0F);
      for (std::int64_t k = 0; k < l.count; ++k) add_multiple(m[i], m[i], l[k][i], r[k]);
    }
  });
}

// Names in saved states
constexpr const char* saver_name = "powersgd.saved_by";
std::string error_name(const std::string& parameter) { return "powersgd.error." + parameter; }
std::string basis_name(const std::string& parameter) { return "powersgd.basis." + parameter; }

bool is_all_finite(const Array& array) {
  const Array wide = array.to(Device()).to(Dtype::float64).contiguous();
  const std::span<const double> values(wide.data<double>(), wide.numel());
  return std::ranges::all_of(values, [](double value) { return std::isfinite(value); });
}

/// Cuts an array of `shape` off the front of `flat`.
Array take_front(Array& flat, const Shape& shape) {
  const Array front = flat.slice(0, 0, shape.numel());
  flat = flat.slice(0, shape.numel(), flat.numel());
  return front.reshape(shape);
}

bool is_compressible(const Array& gradient) { return gradient.dtype() == Dtype::float32; }

class PowerSgd final : public Exchange {
 public:
  PowerSgd(std::unique_ptr<Exchange> others, std::span<const NamedArray> parameters, int rank,
           Group group)
      : others_(std::move(others)),
        parameters_(parameters),
        rank_(rank),
        group_(std::move(group)),
        memories_(parameters.size()) {}

  // Compression waits for the ledger, so that it leaves out unused parameters and failed steps.
  bool overlaps() const override { return false; }
  bool defers(const GradientBucket& bucket) const override { return is_compressible(bucket.flat); }
  double reduce(const BucketJob& job, std::vector<Segment> piggybacked) override {
    return others_->reduce(job, std::move(piggybacked));
  }
  std::size_t reduce_deferred(const DeferredJob&) override;

  void buckets_rebuilt(const Buckets& buckets) override {
    for (std::size_t index = 0; index < memories_.size(); ++index) {
      if (buckets.slot(index) == nullptr) memories_[index].reset();
    }
  }
  void save(State&) const override;
  void load(const State&) override;

 private:
  /// One gradient, and its places in the two all-reduces.
  struct Gradient {
    HostCopy copy;
    const LowRank* memory = nullptr;  ///< Null if it travels whole, in `left`.
    Array values;
    Array left;
    Array right;
    Array own_right;  ///< This rank's term of `right`.
  };

  std::optional<Shape> matrix_shape(std::size_t parameter) const;
  LowRank& memory_of(std::size_t parameter, const Shape& matrix);
  std::vector<Gradient> lay_out(const DeferredJob&, std::span<const std::size_t> chosen,
                                Array& lefts, Array& rights);

  std::unique_ptr<Exchange> others_;
  std::span<const NamedArray> parameters_;
  std::int64_t rank_;
  Group group_;
  std::vector<std::optional<LowRank>> memories_;
};

/// The parameter as a matrix, if an approximation at least halves it.
std::optional<Shape> PowerSgd::matrix_shape(std::size_t parameter) const {
  const Array& values = parameters_[parameter].values;
  if (!is_compressible(values) || values.dim() < 2 || values.numel() == 0) return std::nullopt;
  const Shape shape{values.size(0), values.numel() / values.size(0)};
  if (2 * rank_ * (shape[0] + shape[1]) > values.numel()) return std::nullopt;
  return shape;
}

LowRank& PowerSgd::memory_of(std::size_t parameter, const Shape& matrix) {
  std::optional<LowRank>& memory = memories_[parameter];
  return memory ? *memory : memory.emplace(matrix, rank_, digest_with(0, parameter));
}

std::vector<PowerSgd::Gradient> PowerSgd::lay_out(const DeferredJob& job,
                                                  std::span<const std::size_t> chosen, Array& lefts,
                                                  Array& rights) {
  std::int64_t left_length = 0;
  std::int64_t right_length = 0;
  for (const std::size_t parameter : chosen) {
    const std::optional<Shape> matrix = matrix_shape(parameter);
    left_length += matrix ? rank_ * (*matrix)[0] : parameters_[parameter].values.numel();
    right_length += matrix ? rank_ * (*matrix)[1] : 0;
  }
  Array free_lefts = lefts = Array::empty({left_length});
  Array free_rights = rights = Array::empty({right_length});

  std::vector<Gradient> gradients;
  for (const std::size_t parameter : chosen) {
    const Array& slot = *job.buckets.slot(parameter);
    Gradient& gradient = gradients.emplace_back(Gradient{HostCopy({slot, job.ready})});
    const std::optional<Shape> matrix = matrix_shape(parameter);
    gradient.values = gradient.copy.values().reshape(matrix.value_or(slot.shape()));
    gradient.left = take_front(free_lefts, matrix ? Shape{rank_, (*matrix)[0]} : slot.shape());
    if (!matrix) continue;
    gradient.memory = &memory_of(parameter, *matrix);
    gradient.right = take_front(free_rights, {rank_, (*matrix)[1]});
  }
  return gradients;
}

std::size_t PowerSgd::reduce_deferred(const DeferredJob& job) {
  const Span span(SpanKind::background, "bucket", "PowerSGD");
  std::vector<std::size_t> chosen;
  std::vector<Array> means;  // Those that took another way, and later the factors.
  for (const auto& [parameter, mean] : job.late_means) means.push_back(mean);
  for (std::size_t parameter = 0; parameter < parameters_.size(); ++parameter) {
    const Array* slot = job.buckets.slot(parameter);
    if (slot == nullptr || !job.ledger.get(Ledger::Flag::used, parameter)) continue;
    is_compressible(*slot) ? chosen.push_back(parameter) : means.push_back(*slot);
  }
  Array lefts;
  Array rights;
  std::vector<Gradient> gradients = lay_out(job, chosen, lefts, rights);

  const Array share = constant_beside(lefts, job.share);
  for (const Gradient& gradient : gradients) {
    if (gradient.memory != nullptr) {
      gradient.memory->find_left(gradient.values, static_cast<float>(job.share), gradient.left);
    } else {
      map_into("PowerSGD", gradient.left, functor::Mul{}, gradient.values, share);
    }
  }
  group_.all_reduce(lefts);

  for (Gradient& gradient : gradients) {
    if (gradient.memory == nullptr) continue;
    LowRank::find_right(gradient.values, gradient.left, gradient.right);
    gradient.own_right = gradient.right.clone();
  }
  group_.all_reduce(rights);

  // A step with NaN or infinity anywhere is likely to be skipped, so nothing is remembered of it.
  means.insert(means.end(), {lefts, rights});
  const bool learns = std::ranges::all_of(means, is_all_finite);
  for (const auto& [copy, memory, values, left, right, own_right] : gradients) {
    if (memory != nullptr && learns) memory->learn(values, left, own_right, right);
    memory != nullptr ? LowRank::expand(left, right, values) : values.copy_(left);
    copy.write_back();
  }
  return 2;
}

void PowerSgd::save(State& state) const {
  state[saver_name] = Array::from_vector<std::int64_t>({group_.rank()}, {});
  for (std::size_t index = 0; index < memories_.size(); ++index) {
    const std::optional<LowRank>& memory = memories_[index];
    if (!memory) continue;
    state[error_name(parameters_[index].name)] = memory->error.clone();
    state[basis_name(parameters_[index].name)] = memory->basis.clone();
  }
}

/// The error feedback is dropped unless this very rank saved it. Otherwise each rank of a job that
/// has been resized would send that of rank 0 again.
void PowerSgd::load(const State& state) {
  const auto saver = state.find(saver_name);
  const bool is_own = saver != state.end() && saver->second.item<int>() == group_.rank();
  for (std::size_t index = 0; index < parameters_.size(); ++index) {
    const std::optional<Shape> matrix = matrix_shape(index);
    const auto error = state.find(error_name(parameters_[index].name));
    const auto basis = state.find(basis_name(parameters_[index].name));
    if (!matrix || error == state.end() || basis == state.end()) continue;
    if (error->second.shape() != *matrix || !is_compressible(error->second)) {
      fail("'{}' is {} {}, but this module needs float32 {}", error->first, error->second.dtype(),
           error->second.shape(), *matrix);
    }
    const LowRank& memory = memory_of(index, *matrix);
    if (is_own) memory.error.copy_(error->second);
    // With another rank of approximation, the iteration starts afresh.
    if (basis->second.shape() == memory.basis.shape()) memory.basis.copy_(basis->second);
  }
}

}  // namespace

std::unique_ptr<Exchange> make_power_sgd(std::unique_ptr<Exchange> others,
                                         std::span<const NamedArray> parameters, int rank,
                                         const Group& group) {
  return std::make_unique<PowerSgd>(std::move(others), parameters, rank, group);
}

}  // namespace lockstep::detail
