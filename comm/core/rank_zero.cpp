#include <exception>
#include <string>

#include <lockstep/comm/core/rank_zero.h>
#include <lockstep/comm/section.h>

namespace lockstep::detail {

void on_rank_zero(const Group& group, const std::function<void()>& action) {
  std::string message;
  std::int64_t length = -1;  // No failure.
  try {
    if (group.rank() == 0) {
      const Section section("reading or writing files");
      action();
    }
  } catch (const std::exception& error) {
    message = error.what();
    length = std::ssize(message);
  }
  group.broadcast(Array::wrap(&length, {}, Dtype::int64), 0);
  if (length < 0) return;
  message.resize(length);
  group.broadcast(Array::wrap(message.data(), {length}, Dtype::uint8), 0);
  throw Error(message);
}

}  // namespace lockstep::detail
