#include <lockstep/reducer/core/ledger.h>

namespace lockstep::detail {
namespace {
constexpr std::size_t mark_count = static_cast<std::size_t>(Ledger::Mark::trainable) + 1;
constexpr std::int64_t figure_count = static_cast<std::int64_t>(Ledger::Figure::checksum) + 1;
}  // namespace

Ledger::Ledger(std::size_t parameters, std::size_t buffers)
    : parameters_(parameters),
      marks_(Array::zeros({static_cast<std::int64_t>(mark_count * parameters + buffers)},
                          Dtype::uint8)),
      figures_(Array::zeros({2 * figure_count}, Dtype::int64)) {}

std::uint8_t& Ledger::mark(Mark kind, std::size_t parameter) const {
  return marks_.data<std::uint8_t>()[mark_count * parameter + static_cast<std::size_t>(kind)];
}

std::uint8_t& Ledger::buffer_mark(std::size_t buffer) const {
  return marks_.data<std::uint8_t>()[mark_count * parameters_ + buffer];
}

std::int64_t* Ledger::pair(Figure figure) const {
  return figures_.data<std::int64_t>() + 2 * static_cast<std::int64_t>(figure);
}

void Ledger::set(Mark kind, std::size_t parameter, bool value) { mark(kind, parameter) = value; }
bool Ledger::get(Mark kind, std::size_t parameter) const { return mark(kind, parameter) != 0; }
void Ledger::set_buffer_changed(std::size_t buffer, bool value) { buffer_mark(buffer) = value; }
bool Ledger::buffer_changed(std::size_t buffer) const { return buffer_mark(buffer) != 0; }

void Ledger::set(Figure figure, std::int64_t value) {
  pair(figure)[0] = value;
  pair(figure)[1] = ~value;
}

Ledger::Range Ledger::get(Figure figure) const {
  return {.lowest = ~pair(figure)[1], .highest = pair(figure)[0]};
}

std::vector<Segment> Ledger::segments() const {
  return {{marks_, ReduceOp::max}, {figures_, ReduceOp::max}};
}

}  // namespace lockstep::detail
