#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <lockstep/reducer/core/ledger.h>

namespace lockstep::detail {

/// As nn::BufferSync, which this part of the library cannot see.
enum class BufferOp { mean, min, max, rank_zero };

/// A buffer that every rank has a copy of.
struct ReplicatedBuffer {
  Array values;
  std::optional<BufferOp> sync;  ///< Nothing for a buffer that each rank updates by itself.
};

/// A mean is a sum until it is unpacked, and so is rank 0's value, to which the others add nothing.
ReduceOp op_for(BufferOp);
/// The value that leaves a reduction unchanged, for a rank that has no say in it.
Array identity_of(ReduceOp, Dtype);
/// A buffer travels in 64 bits, where the mean of equal float32 values is that very value.
Dtype packed_dtype(const Array& buffer);
/// Words to add to a buffer's description, such as ", by max". There are none for a default.
std::string describe_sync(std::optional<BufferOp>);

/// A copy of a buffer, inside a segment that is all-reduced.
struct PackedBuffer {
  Array values;
  Array terms;  ///< For a mean: the number of ranks that `values` is the sum over.
};
using PackedBuffers = std::map<std::size_t, PackedBuffer>;

/// Makes the ranks agree on the buffers that a step changed, each in the way of its BufferOp.
///
/// Those that changed lately travel with the last bucket, on the guess that they have again. The
/// ledger then shows which results to keep, and which other buffers need a round of their own. So a
/// constant buffer never travels.
class BufferReducer {
 public:
  BufferReducer(const std::vector<ReplicatedBuffer>&, const Group&);

  std::size_t size() const { return buffers_.size(); }
  void write_changes(Ledger&) const;
  /// Copies of the buffers that are expected to have changed.
  std::vector<Segment> pack_expected(bool has_samples, PackedBuffers&) const;
  /// Copies of the others that the ledger shows to have changed. If no rank has samples, the first
  /// copies are of no use, and all ranks have an equal say in all that changed.
  std::vector<Segment> pack_unexpected(const Ledger&, bool has_samples, bool any_rank_has_samples,
                                       PackedBuffers&) const;
  /// Writes back the results for all that changed.
  void unpack(const Ledger&, const PackedBuffers&);

  /// For how many more steps each buffer is expected to change.
  std::vector<std::int64_t> expectations() const;
  /// Also takes the buffers, as they are now, for unchanged.
  void restore(const std::vector<std::int64_t>& expectations);

 private:
  struct Buffer {
    Array values;
    BufferOp sync;
    std::uint64_t version;
    std::int64_t steps_expected = 0;
  };

  std::vector<Segment> pack(const std::vector<std::size_t>& chosen, bool has_say,
                            PackedBuffers&) const;

  std::vector<Buffer> buffers_;
  int rank_;
  bool is_alone_;
};

}  // namespace lockstep::detail
