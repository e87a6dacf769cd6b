#include <algorithm>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/array/files/formats.h>
#include <lockstep/base/file.h>
#include <lockstep/reducer/core/agreement.h>
#include <lockstep/train/cli/checks.h>
#include <lockstep/train/program.h>
#include <lockstep/train/state/folder.h>
#include <lockstep/train/state/snapshot.h>

namespace lockstep::detail {

// ---- settings -----------------------------------------------------------------------------------

namespace {

/// What all ranks must agree on. A path may differ, since a machine may keep its data anywhere.
std::vector<std::string> shared_settings(const train::Options& options) {
  const auto with_number = [](const char* flag, const auto& number) {
    return number ? fmt::format("{} {}", flag, *number) : fmt::format("no {}", flag);
  };
  const auto given = [](const char* flag, bool is_given) {
    return fmt::format("{}{}", is_given ? "" : "no ", flag);
  };
  return {
      with_number("--epochs", options.epochs),
      with_number("--steps", options.steps),
      fmt::format("--batch-size {}", options.batch_size),
      fmt::format("--lr {}", options.lr),
      options.schedule == train::ScheduleKind::cosine ? "--schedule cosine" : "--schedule constant",
      fmt::format("--dropout {}", options.dropout),
      fmt::format("--seed {}", options.seed),
      options.shuffle ? "shuffling" : "--no-shuffle",
      options.eval ? "evaluation" : "--no-eval",
      with_number("--shards", options.shards),
      with_number("--micro-batch-size", options.micro_batch_size),
      with_number("--warmup-steps", options.warmup_steps),
      fmt::format("--precision {}", options.precision),
      "--sharding " + to_string(options.sharding),
      given("--drop-last", options.drop_last),
      given("--checkpoint-skip-frozen", options.checkpoint_skip_frozen),
      with_number("--checkpoint-every", options.checkpoint_every),
      given("--checkpoint-dir", !options.checkpoint_dir.empty()),
      given("--init", !options.init.empty()),
      given("--save", !options.save.empty()),
      given("--report", !options.report.empty()),
      given("--trace", !options.trace.empty())};
}

}  // namespace

void require_valid_settings(const train::Options& options, const Group& group) {
  require_same_lines("Run", "settings", group, shared_settings(options));
  if (options.checkpoint_every.value_or(1) < 1) {
    fail("Run: cannot save every {} steps", *options.checkpoint_every);
  }
  if (options.micro_batch_size.value_or(1) < 1) {
    fail("Run: a micro-batch cannot have at most {} samples", *options.micro_batch_size);
  }
  if (options.precision != Dtype::float32 && options.precision != Dtype::bfloat16) {
    fail("Run: the precision must be float32 or bfloat16, not {}", options.precision);
  }
  if (options.shards && *options.shards < group.size()) {
    fail("Run: {} shards are too few for {} ranks", *options.shards, group.size());
  }
  if (options.shards && options.devices.size() > 1) {
    fail("Run: shards need one device for each rank, not {}", options.devices.size());
  }
}

// ---- outputs: none may overwrite an input, a saved state or another output ----------------------

namespace {

namespace fs = std::filesystem;
using train::FlagPath;

/// Whether an existing file is what an earlier run wrote for the same flag.
using IsEarlierOutput = std::function<bool(const fs::path&)>;

struct OutputFile : FlagPath {
  IsEarlierOutput is_earlier_output;
};

IsEarlierOutput starting_with(const std::string& start) {
  return [start](const fs::path& path) {
    std::string found(start.size(), '\0');
    std::ifstream(path, std::ios::binary).read(found.data(), std::ssize(found));
    return found == start;
  };
}

/// With no model to compare it with, any safetensors file passes.
bool holds_weights(const fs::path& path, const nn::Module* model) try {
  InputFile file(path);
  const SafetensorsHeader header = read_safetensors_header(file);
  if (model == nullptr) return true;
  const auto weights = model->state_dict();
  return std::ranges::all_of(header.entries,
                             [&](const auto& entry) { return weights.contains(entry.name); });
} catch (const Error&) {
  return false;
}

std::vector<OutputFile> outputs_of(const train::Options& options, const nn::Module* model) {
  const fs::path lines = options.metrics.empty() ? fs::path() : options.metrics / "metrics.jsonl";
  return {{{"--save", options.save},
           [model](const fs::path& path) { return holds_weights(path, model); }},
          {{"--report", options.report}, starting_with(R"({"ranks":)")},
          {{"--trace", options.trace}, starting_with(R"({"traceEvents":)")},
          {{"--metrics", lines}, starting_with(R"({"step":)")}};
}

/// It sees through symbolic and hard links, whether or not the file exists yet.
bool is_same_file(const fs::path& one, const fs::path& other) {
  if (one.empty() || other.empty()) return false;
  std::error_code ignored;
  return fs::equivalent(one, other, ignored) || destination_of(one) == destination_of(other);
}

bool lies_under(const fs::path& path, const fs::path& folder) {
  const fs::path inner = destination_of(path);
  const fs::path outer = destination_of(folder);
  return std::ranges::mismatch(outer, inner).in1 == outer.end();
}

/// Whether `file` is in `folder` or below it, or is linked from there.
bool folder_holds(const fs::path& folder, const fs::path& file) {
  if (lies_under(file, folder)) return true;
  constexpr int most_entries = 100'000;  // A data set can have millions.
  constexpr auto options = fs::directory_options::follow_directory_symlink |
                           fs::directory_options::skip_permission_denied;
  std::error_code ignored;
  fs::recursive_directory_iterator entry(folder, options, ignored);
  for (int seen = 0; seen < most_entries && entry != fs::end(entry); ++seen) {
    if (fs::equivalent(*entry, file, ignored)) return true;
    entry.increment(ignored);
  }
  return false;
}

/// The weights in a model's folder look like those of an earlier --save, but they are the input.
bool is_published_weights(const fs::path& file, const fs::path& folder) {
  std::error_code ignored;
  if (!fs::exists(folder / "config.json", ignored)) return false;
  return std::ranges::any_of(fs::directory_iterator(folder, ignored), [&](const fs::path& entry) {
    return entry.filename().string().starts_with("model") && fs::equivalent(entry, file, ignored);
  });
}

void require_distinct(const FlagPath& output, const FlagPath& other) {
  if (!is_same_file(output.path, other.path)) return;
  const std::string spelling = other.path == output.path ? "" : ", " + other.path.string();
  fail("{}: {} would overwrite the file of {}{}", output.path.string(), output.flag, other.flag,
       spelling);
}

/// An output may lie in a folder of inputs, and may replace what the same flag wrote there earlier.
void protect_files_in(const FlagPath& folder, const OutputFile& output) {
  std::error_code ignored;
  if (!fs::is_directory(folder.path, ignored) || !would_replace_contents(output.path)) return;
  const bool is_own = output.is_earlier_output && output.is_earlier_output(output.path);
  if (is_own ? !is_published_weights(output.path, folder.path)
             : !folder_holds(folder.path, output.path)) {
    return;
  }
  fail("{}: {} would overwrite a file in the folder of {}", output.path.string(), output.flag,
       folder.flag);
}

void protect_saved_states(const fs::path& checkpoint_dir, const FlagPath& output) {
  const fs::path file = destination_of(output.path);
  std::error_code ignored;
  const bool is_of_a_state = is_state_folder(file.parent_path()) && fs::exists(file, ignored) &&
                             (file.extension() == ".safetensors" || file.stem() == "manifest");
  // A new file is refused too in one of this job's states, since it would be removed with it.
  const auto holds_it = [&](const fs::path& state) { return folder_holds(state, file); };
  if (is_of_a_state || std::ranges::any_of(states_in(checkpoint_dir), holds_it)) {
    fail("{}: {} would write into a saved state", output.path.string(), output.flag);
  }
  if (!checkpoint_dir.empty())
    require_distinct(output, {"--checkpoint-dir", checkpoint_dir / "lock"});
}

void require_separate(const train::Options& options, std::vector<FlagPath> inputs,
                      std::vector<OutputFile> outputs) {
  inputs.push_back({"--data", options.data});
  inputs.push_back({"--init", options.init});
  // A pipe or a device has nothing to lose, and a program may take a folder for an output.
  std::erase_if(outputs, [](const OutputFile& output) {
    std::error_code ignored;
    const fs::file_status status = fs::status(output.path, ignored);
    return output.path.empty() || (fs::exists(status) && !fs::is_regular_file(status));
  });
  for (auto output = outputs.begin(); output != outputs.end(); ++output) {
    for (auto other = outputs.begin(); other != output; ++other) require_distinct(*output, *other);
    for (const FlagPath& input : inputs) {
      require_distinct(*output, input);
      protect_files_in(input, *output);
    }
    protect_saved_states(options.checkpoint_dir, *output);
  }
}

}  // namespace

void require_writable_outputs(const train::Options& options, const nn::Module& model) {
  require_separate(options, {}, outputs_of(options, &model));
  for (const fs::path& path : {options.save, options.report, options.trace}) {
    if (path.empty()) continue;
    require_writable(path);
    if (!options.metrics.empty() && lies_under(options.metrics, path)) {
      fail("{}: cannot write a file where --metrics makes a folder", path.string());
    }
  }
}

}  // namespace lockstep::detail

namespace lockstep::train {

void require_separate_files(const Options& options, const std::vector<FlagPath>& inputs,
                            const std::vector<FlagPath>& outputs) {
  std::vector<detail::OutputFile> all = detail::outputs_of(options, nullptr);
  for (const FlagPath& output : outputs) all.push_back({output, {}});
  detail::require_separate(options, inputs, std::move(all));
}

}  // namespace lockstep::train
