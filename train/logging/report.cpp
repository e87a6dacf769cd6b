#include <nlohmann/json.hpp>
#include <zlib.h>

#include <algorithm>
#include <cmath>

#include <lockstep/train/logging/report.h>

namespace lockstep::detail {
namespace {

double median(std::span<const double> unsorted) {
  if (unsorted.empty()) return NAN;
  std::vector<double> seconds(unsorted.begin(), unsorted.end());
  std::ranges::sort(seconds);
  return (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2;
}

}  // namespace

std::string to_json(const Report& report) {
  const TimeSplit time = report.time.value_or(TimeSplit{NAN, NAN, NAN});
  const nlohmann::ordered_json json{
      {"ranks", report.peak_rss_kib.size()},
      {"step_ms", 1000 * median(steady(report.step_seconds))},
      {"compute_ms", 1000 * time.compute},
      {"communication_ms", 1000 * time.communication},
      {"waiting_ms", 1000 * time.waiting},
      {"peak_rss_mb", static_cast<double>(std::ranges::max(report.peak_rss_kib)) / 1024},
      {"test_loss", report.test ? report.test->loss() : NAN},
      {"test_accuracy", report.test ? report.test->accuracy() : NAN},
      {"parameter_checksums", report.parameter_checksums},
      {"losses", report.losses},
  };
  return json.dump() + "\n";
}

std::uint32_t checksum(const Tensors& tensors) {
  uLong crc = 0;
  for (const Array array : tensors) {
    const Array packed = array.to(Device()).contiguous();
    if (packed.numel() > 0) crc = crc32_z(crc, packed.data<Bytef>(), packed.nbytes());
  }
  return static_cast<std::uint32_t>(crc);
}

}  // namespace lockstep::detail
