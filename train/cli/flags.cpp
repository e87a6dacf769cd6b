// The only file that includes CLI11, which is slow to compile.
#include <CLI/CLI.hpp>

#include <charconv>
#include <cmath>
#include <limits>
#include <span>

#include <lockstep/array/array.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/version.h>
#include <lockstep/train/cli/flags.h>

namespace lockstep::detail {
namespace {

using train::Options;
using train::ScheduleKind;

/// CLI11's own conversions would read 010 as 8, and let nan or a number that overflows pass.
template <class T>
T to_number(const std::string& text, T least, T most, std::string_view expected) {
  T value{};
  const char* const end = text.data() + text.size();
  const auto [stop, problem] = std::from_chars(text.data(), end, value);
  const bool in_range = value >= least && value <= most;
  if (problem != std::errc() || stop != end || !in_range) fail("'{}' is not {}", text, expected);
  return value;
}

template <class T>
auto whole_number(T least, T most = std::numeric_limits<T>::max()) {
  return [=](const std::string& text) {
    return to_number(text, least, most, fmt::format("a whole number from {} to {}", least, most));
  };
}

double to_rate(const std::string& text) {
  return to_number<double>(text, 0, std::numeric_limits<float>::max(),
                           "a finite number of at least 0");
}

double to_finite(const std::string& text) {
  constexpr double largest = std::numeric_limits<double>::max();
  return to_number(text, -largest, largest, "a finite number");
}

double to_probability(const std::string& text) {
  return to_number(text, 0.0, std::nextafter(1.0, 0.0), "a number of at least 0 and below 1");
}

ScheduleKind to_schedule(const std::string& text) {
  if (text != "cosine" && text != "constant") fail("'{}' is neither cosine nor constant", text);
  return text == "cosine" ? ScheduleKind::cosine : ScheduleKind::constant;
}

Wire to_wire(const std::string& text) {
  for (const Wire wire : {Wire::float32, Wire::bfloat16, Wire::float16, Wire::powersgd}) {
    if (text == to_string(wire)) return wire;
  }
  fail("'{}' is not float32, bfloat16, float16 or powersgd", text);
}

ParameterSharding to_sharding(const std::string& text) {
  using enum ParameterSharding;
  for (const ParameterSharding sharding : {none, gradients, full, hybrid}) {
    if (text == to_string(sharding)) return sharding;
  }
  fail("'{}' is not none, gradients, full or hybrid", text);
}

Dtype to_precision(const std::string& text) {
  if (text != "float32" && text != "bfloat16") fail("'{}' is neither float32 nor bfloat16", text);
  return text == "float32" ? Dtype::float32 : Dtype::bfloat16;
}

std::filesystem::path to_path(const std::string& text) {
  if (text.empty()) fail("the path is empty");
  return text;
}

std::vector<Device> to_devices(const std::string& text) {
  std::vector<Device> devices;
  for (std::size_t begin = 0, end = 0; begin <= text.size(); begin = end + 1) {
    end = std::min(text.find(',', begin), text.size());
    // Only an allocation shows whether this build and this machine have the device.
    const Device device =
        Array::empty({1}, Dtype::float32, text.substr(begin, end - begin)).device();
    if (std::ranges::count(devices, device) > 0) fail("'{}' lists {} twice", text, device);
    devices.push_back(device);
  }
  return devices;
}

template <class Field, class Convert>
CLI::Option* add(CLI::App& app, const std::string& flag, const char* value_name, Field& field,
                 Convert convert, const std::string& help) {
  const auto assign = [flag, &field, convert](const CLI::results_t& texts) {
    try {
      field = convert(texts.back());
    } catch (const Error& error) {
      fail("{}: {}", flag, error.what());
    }
    return true;
  };
  return app.add_option(flag, assign, help)->type_name(value_name)->take_last();
}

void add_flags(CLI::App& app, Options& options) {
  const auto text_of = [](const auto& number) { return fmt::format("{}", number); };
  const auto text_if = [&](const auto& number) { return number ? text_of(*number) : ""; };

  add(app, "--data", "PATH", options.data, to_path, "Where the data is")
      ->default_str(options.data.string());
  add(app, "--epochs", "N", options.epochs, whole_number(0), "Stop after N epochs")
      ->default_str(text_if(options.epochs));
  add(app, "--steps", "N", options.steps, whole_number<std::int64_t>(0), "Stop after N steps")
      ->default_str(text_if(options.steps));
  add(app, "--batch-size", "N", options.batch_size, whole_number(1), "Over all ranks")
      ->default_str(text_of(options.batch_size));
  add(app, "--micro-batch-size", "N", options.micro_batch_size, whole_number<std::int64_t>(1),
      "A rank takes its part of a batch in passes of at most N samples")
      ->default_str(text_if(options.micro_batch_size));
  app.add_flag_callback(
      "--drop-last", [&] { options.drop_last = true; },
      "Skip an epoch's last batch if it is short");
  add(app, "--precision", "NAME", options.precision, to_precision,
      "float32, or bfloat16 for mixed precision")
      ->default_str(to_string(options.precision));
  add(app, "--lr", "X", options.lr, to_rate, "The peak learning rate")
      ->default_str(text_of(options.lr));
  add(app, "--schedule", "NAME", options.schedule, to_schedule, "cosine (with warm-up) or constant")
      ->default_str(options.schedule == ScheduleKind::cosine ? "cosine" : "constant");
  add(app, "--warmup-steps", "N", options.warmup_steps, whole_number<std::int64_t>(0),
      "Raise the rate over N steps; by default 100 for cosine, 0 for constant")
      ->default_str(text_if(options.warmup_steps));
  add(app, "--dropout", "P", options.dropout, to_probability, "The share of activations to drop")
      ->default_str(text_of(options.dropout));
  add(app, "--seed", "N", options.seed, whole_number<std::uint64_t>(0),
      "For the weights, the order of samples and dropout")
      ->default_str(text_of(options.seed));
  app.add_flag_callback("--no-shuffle", [&] { options.shuffle = false; }, "Keep the file's order");
  app.add_flag_callback("--no-eval", [&] { options.eval = false; }, "Skip evaluation");
  add(app, "--threads", "N", options.threads, whole_number(1, 1024),
      "For each rank; by default the ranks share the cores");
  add(app, "--loader-threads", "N", options.loader_threads, whole_number(1, 256),
      "Threads of each rank that prepare batches")
      ->default_str(text_of(options.loader_threads));
  add(app, "--device", "LIST", options.devices, to_devices,
      "For each rank, as in cuda or cpu:0,cpu:1")
      ->default_str(to_string(options.devices.at(0)));
  add(app, "--init", "FILE", options.init, to_path, "Start from these weights (safetensors)");
  add(app, "--save", "FILE", options.save, to_path, "Write the final weights (safetensors)");
  add(app, "--report", "FILE", options.report, to_path, "Write losses, time and memory (JSON)");
  add(app, "--metrics", "DIR", options.metrics, to_path,
      "Write metrics as they come (JSON Lines and TensorBoard)");
  add(app, "--checkpoint-dir", "DIR", options.checkpoint_dir, to_path,
      "Save the training state here, and resume from it");
  add(app, "--checkpoint-every", "N", options.checkpoint_every, whole_number<std::int64_t>(1),
      "Save it every N steps; by default after each epoch");
  add(app, "--checkpoint-keep", "N", options.checkpoint_keep, whole_number(1),
      "Keep the last N states")
      ->default_str(text_of(options.checkpoint_keep));
  app.add_flag_callback(
      "--checkpoint-skip-frozen", [&] { options.checkpoint_skip_frozen = true; },
      "Leave frozen weights out of the saved state");
  add(app, "--shards", "K", options.shards, whole_number(1, 1 << 16),
      "Get the same bits on any number of ranks up to K")
      ->default_str(text_if(options.shards));
  add(app, "--wire", "NAME", options.wire, to_wire,
      "Between machines: float32, bfloat16, float16 or powersgd")
      ->default_str(to_string(options.wire));
  app.add_flag_callback(
      "--fully-sharded", [&] { options.sharding = ParameterSharding::full; },
      "Divide weights, gradients and optimizer state among the ranks");
  add(app, "--sharding", "NAME", options.sharding, to_sharding,
      "What to divide: none, gradients, full, or hybrid (full within each machine)")
      ->default_str(to_string(options.sharding));
  add(app, "--trace", "FILE", options.trace, to_path, "Write a timeline of all ranks (Perfetto)");
  app.set_version_flag("--version", fmt::format("lockstep {}\n", version()));
}

void add_own_flag(CLI::App& app, const train::Flag& flag) {
  if (!flag.name.starts_with("--")) fail("Flag: the name '{}' does not start with --", flag.name);
  // The program's own flag wins, so that a new standard flag breaks no program.
  if (CLI::Option* standard = app.get_option_no_throw(flag.name)) app.remove_option(standard);

  const auto add_to = [&]<class T>(T* variable) {
    if (variable == nullptr) fail("Flag: {} has no variable", flag.name);
    const auto with = [&](const char* value_name, auto convert, const auto& shown) {
      add(app, flag.name, value_name, *variable, convert, flag.help)
          ->default_str(fmt::format("{}", shown));
    };
    if constexpr (std::is_same_v<T, bool>) {
      app.add_flag_callback(flag.name, [variable] { *variable = true; }, flag.help);
    } else if constexpr (std::is_same_v<T, std::int64_t>) {
      with("N", whole_number(std::numeric_limits<T>::min()), *variable);
    } else if constexpr (std::is_same_v<T, double>) {
      with("X", to_finite, *variable);
    } else if constexpr (std::is_same_v<T, std::string>) {
      with("TEXT", std::identity(), *variable);
    } else {
      with("PATH", to_path, variable->string());
    }
  };
  std::visit(add_to, flag.variable);
}

/// CLI11 takes any next word as a value, so `--save --no-eval` would write a file of that name.
void refuse_flags_as_paths(const CLI::App& app, std::span<const char* const> words) {
  for (std::size_t index = 0; index + 1 < words.size(); ++index) {
    std::string flag = words[index];
    if (flag.ends_with('=')) flag.pop_back();  // As from `--save=$UNSET`.
    const CLI::Option* option = app.get_option_no_throw(flag);
    if (option == nullptr || option->get_items_expected_min() == 0) continue;
    const std::string_view value = words[++index];
    const std::string type = option->get_type_name();
    const bool takes_path = type == "PATH" || type == "FILE" || type == "DIR";
    if (takes_path && (value.starts_with("--") || value == "-h")) {
      fail("{}: it needs a path, but {} looks like a flag. For that name, write ./{}", flag, value,
           value);
    }
  }
}

}  // namespace

std::variant<Options, Help> parse_flags(int argc, const char* const* argv,
                                        const std::string& description, const Options& defaults,
                                        const std::vector<train::Flag>& own) {
  Options options = defaults;
  CLI::App app(description, std::filesystem::path(argv[0]).filename());
  add_flags(app, options);
  for (const train::Flag& flag : own) add_own_flag(app, flag);
  refuse_flags_as_paths(app, std::span(argv, argc).subspan(1));
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return Help{app.help()};
  } catch (const CLI::CallForVersion& call) {
    return Help{call.what()};
  } catch (const CLI::ParseError& error) {
    fail("{} (--help lists the flags)", error.what());
  }

  for (const char* flag : {"--checkpoint-every", "--checkpoint-keep", "--checkpoint-skip-frozen"}) {
    if (app.count(flag) > 0 && options.checkpoint_dir.empty()) {
      fail("{}: nothing is saved without --checkpoint-dir", flag);
    }
  }
  if (options.shards && options.devices.size() > 1) {
    fail("--shards: each rank must have one device, but --device lists {}", options.devices.size());
  }
  if (options.shards && options.wire != Wire::float32) {
    fail("--shards: the same bits need --wire float32");
  }

  if (options.sharding != ParameterSharding::none) {
    const char* flag = app.count("--sharding") > 0 ? "--sharding" : "--fully-sharded";
    if (options.shards) fail("{}: it cannot keep the same bits, as --shards asks", flag);
    if (options.wire != Wire::float32) fail("{}: it needs --wire float32", flag);
    if (options.devices.size() > 1) {
      fail("{}: each rank must have one device, but --device lists {}", flag,
           options.devices.size());
    }
  }

  // A length that the user gave is not cut short by a default of the other kind.
  const bool gave_epochs = app.count("--epochs") > 0;
  const bool gave_steps = app.count("--steps") > 0;
  if (gave_steps && !gave_epochs) options.epochs.reset();
  if (gave_epochs && !gave_steps) options.steps.reset();
  return options;
}

}  // namespace lockstep::detail
