#include <utility>

#include <lockstep/base/fail.h>
#include <lockstep/comm/section.h>
#include <lockstep/comm/watchdog/process_scan.h>
#include <lockstep/comm/watchdog/rank_state.h>

namespace lockstep {

struct Section::State {
  std::string name;
  detail::Descriptor flag;  ///< Shows the section to ranks that wait for this one at start-up.
};

Section::Section(std::string name) {
  using namespace detail::watchdog;
  if (name.empty()) detail::fail("Section: the name is empty");
  state_ = std::make_unique<State>(State{std::move(name), raise_flag(ProcessFlag::section)});
  begin_section(state_->name);
}

Section::~Section() { detail::watchdog::end_section(state_->name); }

}  // namespace lockstep
