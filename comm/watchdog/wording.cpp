#include <fmt/format.h>

#include <algorithm>

#include <lockstep/comm/watchdog/wording.h>

namespace lockstep::detail::watchdog {
namespace {

std::string abridge(std::vector<std::string> items, std::size_t total, std::size_t most,
                    std::string_view separator) {
  items.resize(std::min(items.size(), most));
  const std::string shown = fmt::format("{}", fmt::join(items, separator));
  return total > items.size() ? fmt::format("{} and {} more", shown, total - items.size()) : shown;
}

}  // namespace

const ReducerReport* reducer_at_work(const Heartbeat& report) {
  for (const ReducerReport& reducer : report.reducers) {
    if (reducer.phase != "idle") return &reducer;
  }
  return report.reducers.empty() ? nullptr : &report.reducers.front();
}

std::string phase_of(const Heartbeat& report) {
  if (report.stage != Stage::running) return "ended";
  if (!report.section.empty()) return "section";
  const ReducerReport* reducer = reducer_at_work(report);
  if (reducer != nullptr && reducer->phase != "idle") return reducer->phase;
  return std::ranges::any_of(report.waits, &WaitReport::blocks) ? "collective" : "computing";
}

std::string name_parameters(const ReducerReport& reducer) {
  std::vector<std::string> names;
  names.reserve(reducer.awaited_parameters.size());
  for (const std::string& name : reducer.awaited_parameters) names.push_back("'" + name + "'");
  return abridge(names, reducer.awaited_count, 4, ", ");
}

std::string whereabouts_of(const Heartbeat& report) {
  std::string text = fmt::format("host {}, pid {}, step {}", report.host, report.pid, report.step);
  if (!report.section.empty()) text += fmt::format(", in section '{}'", report.section);
  const ReducerReport* reducer = reducer_at_work(report);
  if (reducer != nullptr && reducer->phase == "backward") {
    text += ", in backward";
    if (reducer->awaited_count > 0)
      text += " with no gradient yet for " + name_parameters(*reducer);
  }
  text += report.last_collective.empty() ? ", no collective yet"
                                         : ", last collective " + report.last_collective;
  return for_terminal(text);
}

std::string name_ranks(const std::vector<int>& ranks) {
  std::vector<std::string> names;
  names.reserve(ranks.size());
  for (const int rank : ranks) names.push_back(fmt::format("rank {}", rank));
  return abridge(names, names.size(), 8, ", ");
}

std::string join_sentences(const std::vector<std::string>& sentences) {
  return abridge(sentences, sentences.size(), 4, "; ");
}

std::string for_terminal(std::string text) {
  std::ranges::replace_if(
      text, [](unsigned char byte) { return byte < 0x20 || byte == 0x7f; }, '?');
  return text;
}

}  // namespace lockstep::detail::watchdog
