#include <array>
#include <utility>

#include <lockstep/array/core/access.h>
#include <lockstep/array/core/format.h>
#include <lockstep/array/core/geometry.h>
#include <lockstep/array/core/residency.h>

namespace lockstep::detail {

Storage::Storage(void* first_byte, std::size_t size, Device home, std::shared_ptr<void> keeper)
    : data(static_cast<std::byte*>(first_byte)),
      bytes(size),
      device(home),
      owner(std::move(keeper)) {}

std::uint64_t Storage::next_serial() {
  static std::atomic<std::uint64_t> serial = 0;
  return serial.fetch_add(1, std::memory_order_relaxed);
}

void require_defined(std::string_view op, const Array& array) {
  if (!array.defined()) fail("{}: the array is undefined", op);
}

void require_distinct_elements(std::string_view op, const Array& array) {
  require_defined(op, array);
  if (repeats_elements(array.shape(), array.strides())) {
    fail("{}: cannot write to an expanded view (shape {}, strides {}); clone() it first", op,
         array.shape(), array.strides());
  }
}

void require_writable(std::string_view op, const Array& array) {
  require_distinct_elements(op, array);
  if (ArrayAccess::is_read_only(array)) {
    fail(
        "{}: it records no history, so it cannot overwrite a tensor (shape {}) that requires grad; "
        "use detach() or NoGrad",
        op, array.shape());
  }
}

bool is_sole_owner(const Array& array) {
  const auto& storage = ArrayAccess::storage(array);
  return storage.use_count() == 1 && !storage->borrowed && !storage->source &&
         storage->bytes == array.nbytes() && !repeats_elements(array.shape(), array.strides());
}

Array raw_bytes(const std::shared_ptr<Storage>& storage) {
  if (storage->source) storage->source->make_resident(*storage);
  // The memory stays even if the storage is evicted.
  auto owners = std::make_shared<std::array<std::shared_ptr<void>, 2>>();
  *owners = {storage, storage->owner};
  return Array::wrap(storage->data, {static_cast<std::int64_t>(storage->bytes)}, Dtype::uint8,
                     std::move(owners), storage->device);
}

void note_use_by_graph(const Array& array) {
  ArrayAccess::storage(array)->version_in_graph.store(array.version(), std::memory_order_relaxed);
}

void preserve_for_graph(const Array& array) {
  const std::shared_ptr<Storage>& storage = ArrayAccess::storage(array);
  if (storage->version_in_graph != array.version()) return;
  storage->preserved = ArrayAccess::storage(raw_bytes(storage).clone());
  storage->preserved->version = array.version();
}

Array at_version(const Array& array, std::uint64_t version) {
  if (array.version() == version) return array;
  const std::shared_ptr<Storage>& preserved = ArrayAccess::storage(array)->preserved;
  const bool is_preserved = preserved && preserved->version == version;
  return is_preserved ? ArrayAccess::rebased(array, preserved) : Array();
}

Array empty_like(const Array& model, Dtype dtype) {
  const Shape shape = model.shape();
  Array result = Array::empty(shape, dtype, model.device());
  if (model.is_contiguous()) return result;
  return ArrayAccess::view(std::move(result), shape, dense_strides_like(shape, model.strides()), 0);
}

}  // namespace lockstep::detail
