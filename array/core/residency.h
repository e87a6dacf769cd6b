// Arrays whose values are not always in memory: those that are sharded over ranks, and those that
// are still in a file. Such an array has its whole shape, and any op may take it. Its storage has a
// StorageSource, which is asked for the values before each use.
#pragma once

#include <cstdint>
#include <functional>

#include <lockstep/array/array.h>

namespace lockstep::detail {

/// Some consecutive elements of an array, in row-major order.
struct ElementRun {
  std::int64_t first = 0;
  std::int64_t count = 0;

  bool operator==(const ElementRun&) const = default;
};

class StorageSource {
 public:
  virtual ~StorageSource() = default;
  /// Afterwards, the storage's `data` holds its present values.
  virtual void make_resident(Storage&) = 0;
  /// Those elements, if they can be had without making the storage resident. Otherwise undefined.
  virtual Array peek(ElementRun) { return {}; }
};

/// While one lives, no storage that this thread uses is evicted. Each op and each kernel has one.
class ResidencyScope {
 public:
  [[nodiscard]] ResidencyScope();
  ResidencyScope(const ResidencyScope&) = delete;
  ResidencyScope& operator=(const ResidencyScope&) = delete;
  ~ResidencyScope();

  /// A number for this thread's outermost scope, or 0 outside of any.
  static std::uint64_t current();
};

/// The source of a sharded array. Each rank holds one slice, so making the array resident is an
/// all-gather. What is then written to the array finds its way back into the slice.
class Shard : public StorageSource {
 public:
  /// The ranks that an array is sharded over.
  class Ranks {
   public:
    virtual ~Ranks() = default;
    virtual void sum_in_place(const Array&) = 0;  ///< A collective.
    /// With hybrid sharding, several sets of ranks each hold all the slices. This counts them all.
    virtual int count_with_replicas() const = 0;
    virtual bool is_first_replica() const = 0;
  };

  virtual Ranks& ranks() const = 0;
  virtual ElementRun own_run() const = 0;
  /// This rank's slice, in one dimension.
  virtual Array slice() = 0;
  /// The same, for a caller that is about to change it.
  virtual Array slice_to_write() = 0;
  /// Another array that is sharded alike, such as this one's gradient. `role` tells it from the
  /// other siblings, and must be the same on all ranks.
  virtual Array sibling(const Array& slice, const Shape&, std::uint64_t role) = 0;

  /// The elements of any array of the same shape that belong to this rank's slice.
  Array own_part_of(const Array&) const;
  Array peek(ElementRun run) final { return run == own_run() ? slice() : Array(); }
};

/// Marks a copy of a sharded array in another dtype. Autograd saves the original in its place.
struct Conversion final : StorageSource {
  Conversion(Array from, std::uint64_t of_copy)
      : original(std::move(from)), original_version(original.version()), copy_version(of_copy) {}
  void make_resident(Storage& /*storage*/) override {}

  Array original;
  std::uint64_t original_version;
  std::uint64_t copy_version;
};

/// An array on "cpu" that calls `read` for its values: for those that peek() is asked for, or else
/// once for all, at its first use.
Array read_on_demand(const Shape&, Dtype, std::function<Array(ElementRun)> read);

/// Call it before a use that does not begin with data().
void make_resident(const Array&);
/// Whether the array is all of its storage, in row-major order.
bool covers_storage(const Array&);
/// Whether the array is sharded, or a view of one that is.
bool has_sharded_storage(const Array&);
/// Null unless the array is the whole of a sharded one.
Shard* shard_of(const Array&);

/// This rank's slice of a sharded array, or all of any other.
Array local_part(const Array&);
Array local_part_to_write(const Array&);
/// Those elements in one dimension. Where it can, it leaves the array out of memory.
Array peek_elements(const Array&, ElementRun);
/// The same for all of them, in the array's shape.
Array peek_whole(const Array&);
/// Equal for arrays that begin at the same element of one memory, which need not be resident.
const void* identity_of(const Array&);

}  // namespace lockstep::detail
