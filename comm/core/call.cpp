#include <fmt/format.h>

#include <array>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/comm/core/call.h>

namespace lockstep::detail {
namespace {

const char* name_of(ReduceOp op) {
  constexpr std::array names{"sum", "mean", "min", "max"};
  return names.at(static_cast<std::size_t>(op));
}

std::string describe(const Shape& shape) {
  std::vector<std::string> lengths;
  for (const std::int64_t length : shape) {
    lengths.push_back(length == Call::any_length ? "*" : std::to_string(length));
  }
  return fmt::format("[{}]", fmt::join(lengths, ", "));
}

}  // namespace

const char* name_of(Call::Kind kind) {
  constexpr std::array names{
      "all_reduce", "broadcast",      "reduce",          "all_gather",    "gather",
      "scatter",    "reduce_scatter", "all_to_all",      "barrier",       "split",
      "duplicate",  "start",          "allocate_shared", "Sharded::step", "Sharded::state_dict"};
  return names.at(static_cast<std::size_t>(kind));
}

std::string to_string(const Call& call) {
  std::vector<std::string> arguments;
  if (call.dtype) arguments.push_back(fmt::format("{} {}", *call.dtype, describe(call.shape)));
  if (call.op) arguments.emplace_back(name_of(*call.op));
  if (call.root) arguments.push_back(fmt::format("root {}", *call.root));
  if (call.dim) arguments.push_back(fmt::format("dim {}", *call.dim));
  if (call.layout) arguments.push_back(fmt::format("layout {:016x}", *call.layout));
  return fmt::format("{}({}) as collective {}", name_of(call.kind), fmt::join(arguments, ", "),
                     call.sequence);
}

}  // namespace lockstep::detail
