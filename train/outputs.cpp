#include <filesystem>

#include <lockstep/array/fail.h>
#include <lockstep/array/files/atomic_file.h>
#include <lockstep/train/outputs.h>

namespace lockstep::detail {

void require_writable_outputs(const train::Options& options) {
  namespace fs = std::filesystem;
  for (const fs::path& path : {options.save, options.report, options.trace}) {
    if (!path.empty()) require_writable(path);
  }
  const auto resolved = [](const fs::path& path) {
    std::error_code ignored;
    return fs::weakly_canonical(fs::absolute(path), ignored);
  };
  const auto keep_apart = [&](const fs::path& one, const fs::path& other, const char* harm) {
    if (one.empty() || other.empty() || resolved(one) != resolved(other)) return;
    fail("{}: {}", one.string(), harm);
  };
  for (const fs::path& weights : {options.init, options.save}) {
    keep_apart(options.report, weights, "the report would overwrite the weights");
    keep_apart(options.trace, weights, "the trace would overwrite the weights");
  }
  keep_apart(options.trace, options.report, "the trace would overwrite the report");
}

}  // namespace lockstep::detail
