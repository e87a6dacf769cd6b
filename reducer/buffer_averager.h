#pragma once

#include <cstdint>
#include <vector>

#include <lockstep/reducer/ledger.h>

namespace lockstep::detail {

/// Averages over ranks the floating-point buffers that a step changed.
///
/// Those that changed lately travel with the last bucket, on the guess that they have again. The
/// ledger then shows which results to keep, and which other buffers need a round of their own. So a
/// constant buffer never travels.
class BufferAverager {
 public:
  explicit BufferAverager(const std::vector<Array>& buffers);

  std::size_t size() const { return buffers_.size(); }
  void write_changes(Ledger&) const;
  /// Copies of the buffers that are expected to have changed.
  std::vector<Segment> pack_expected();
  /// Copies of the others that the ledger shows to have changed.
  std::vector<Segment> pack_unexpected(const Ledger&);
  /// Writes back the averages of all that changed.
  void unpack(const Ledger&);

  /// For how many more steps each buffer is expected to change.
  std::vector<std::int64_t> expectations() const;
  /// Also takes the buffers, as they are now, for unchanged.
  void restore(const std::vector<std::int64_t>& expectations);

 private:
  struct Buffer {
    Array values;
    std::uint64_t version;
    std::int64_t steps_expected = 0;
    Array packed;  ///< In float64, where the mean of equal values is that very value.
  };
  static std::vector<Segment> pack(const std::vector<Buffer*>&);

  std::vector<Buffer> buffers_;
};

}  // namespace lockstep::detail
