#include <algorithm>
#include <array>

#include <lockstep/reducer/core/bucket_size.h>

namespace lockstep::detail {
namespace {

constexpr std::size_t smallest_bucket = 256 << 10;
constexpr std::size_t largest_bucket = 16 << 20;
/// What a sleeping thread adds to an exchange, which a measurement that spins does not see.
constexpr Seconds time_to_wake{100e-6};

/// The largest size up to `bytes`, if any is that small.
std::size_t bucket_size_up_to(std::size_t bytes) {
  std::size_t size = smallest_bucket;
  while (size < largest_bucket && 4 * size <= bytes) size *= 4;
  return size;
}

/// With fewer than four buckets, there is little to overlap.
std::size_t ceiling_for(std::size_t total_bytes) { return bucket_size_up_to(total_bytes / 4); }

double fastest_all_reduce(const Group& group, const Array& array, int tries) {
  Seconds fastest = Seconds::max();
  for (int attempt = 0; attempt < tries; ++attempt) {
    const Stopwatch stopwatch;
    group.all_reduce(array);
    fastest = std::min(fastest, stopwatch.elapsed());
  }
  return fastest.count();
}

LinkSpeed measure_link(const Group& group) {
  const Array probe = Array::zeros({1 << 18});
  std::array seconds{fastest_all_reduce(group, probe.slice(0, 0, group.size()), 8),
                     fastest_all_reduce(group, probe, 2)};
  group.all_reduce(Array::wrap(seconds.data(), {2}, Dtype::float64), ReduceOp::max);
  const auto [small, large] = seconds;
  return {Seconds(small), static_cast<double>(probe.nbytes()) / std::max(large - small, large / 4)};
}

}  // namespace

std::size_t guessed_bucket_bytes(std::size_t total_bytes) {
  return bucket_size_up_to(total_bytes / 64);
}

std::size_t bucket_bytes_for(LinkSpeed link, std::size_t total_bytes) {
  // A bucket should keep the link busy for four times as long as it then idles.
  const double wanted = 4 * (link.latency + time_to_wake).count() * link.bytes_per_second;
  std::size_t size = smallest_bucket;
  while (size < ceiling_for(total_bytes) && static_cast<double>(size) < wanted) size *= 4;
  return size;
}

std::size_t measured_bucket_bytes(const Group& group, std::size_t total_bytes) {
  if (ceiling_for(total_bytes) == smallest_bucket) return smallest_bucket;
  return bucket_bytes_for(measure_link(group), total_bytes);
}

}  // namespace lockstep::detail
