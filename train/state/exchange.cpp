#include <cstring>
#include <functional>
#include <string_view>
#include <vector>

#include <lockstep/array/core/format.h>
#include <lockstep/train/state/exchange.h>

namespace lockstep::detail {
namespace {

/// Named arrays as one run of bytes. Only ranks of this job read it, so it checks nothing.
class Parcel {
 public:
  Parcel() = default;
  explicit Parcel(std::size_t size) : bytes_(size, '\0') {}

  void put(const NamedArrays& arrays) {
    for (const auto& [name, array] : arrays) {
      const Array plain = array.to(Device()).contiguous();
      const Heading heading{name.size(), plain.shape(), plain.dtype()};
      bytes_.append(reinterpret_cast<const char*>(&heading), sizeof heading).append(name);
      if (plain.numel() > 0) bytes_.append(plain.data<char>(), plain.nbytes());
    }
  }

  Array bytes() { return Array::wrap(bytes_.data(), {std::ssize(bytes_)}, Dtype::uint8); }

  static NamedArrays open(const Array& bytes) {
    NamedArrays arrays;
    const char* next = bytes.numel() > 0 ? bytes.data<char>() : nullptr;
    const char* const end = next + bytes.numel();
    const auto take = [&](void* destination, std::size_t count) {
      if (count > 0) std::memcpy(destination, next, count);
      next += count;
    };
    while (next != end) {
      Heading heading;
      take(&heading, sizeof heading);
      std::string name(heading.name_length, '\0');
      take(name.data(), name.size());
      const Array array = Array::empty(heading.shape, heading.dtype);
      take(array.data(), array.nbytes());
      arrays.emplace(std::move(name), array);
    }
    return arrays;
  }

 private:
  struct Heading {
    std::size_t name_length = 0;
    Shape shape;
    Dtype dtype = Dtype::uint8;
  };

  std::string bytes_;
};

NamedArrays from_rank_zero(const Group& group, const NamedArrays& arrays) {
  Parcel parcel;
  if (group.rank() == 0) parcel.put(arrays);
  std::int64_t size = parcel.bytes().numel();
  group.broadcast(Array::wrap(&size, {}, Dtype::int64), 0);
  if (group.rank() != 0) parcel = Parcel(size);
  group.broadcast(parcel.bytes(), 0);
  return group.rank() == 0 ? arrays : Parcel::open(parcel.bytes());
}

std::int64_t fingerprint(const Array& array) {
  const Array plain = array.to(Device()).contiguous();
  const std::hash<std::string_view> hash;
  const std::size_t of_form = hash(fmt::format("{} {}", plain.dtype(), plain.shape()));
  return static_cast<std::int64_t>(of_form ^ hash({plain.data<char>(), plain.nbytes()}));
}

}  // namespace

NamedArrays gather_differences(const Group& group, const NamedArrays& own) {
  if (group.size() == 1) return {};
  NamedArrays prints;
  for (const auto& [name, array] : own) {
    prints[name] = Array::from_vector<std::int64_t>({fingerprint(array)}, {});
  }
  const NamedArrays prints_of_zero = from_rank_zero(group, prints);

  NamedArrays differences;
  for (const auto& [name, print] : prints) {
    const auto of_zero = prints_of_zero.find(name);
    if (of_zero == prints_of_zero.end() ||
        of_zero->second.item<std::int64_t>() != print.item<std::int64_t>()) {
      differences[fmt::format("{}/own/{}", group.rank(), name)] = own.at(name);
    }
  }
  for (const auto& [name, print] : prints_of_zero) {
    if (own.contains(name)) continue;
    differences[fmt::format("{}/absent/{}", group.rank(), name)] = Array::empty({0}, Dtype::uint8);
  }

  Parcel parcel;
  parcel.put(differences);
  const Array all = group.gather(parcel.bytes(), 0);
  return group.rank() == 0 ? Parcel::open(all) : NamedArrays();
}

NamedArrays hand_out(const Group& group, const NamedArrays& arrays,
                     const NamedArrays& differences) {
  if (group.size() == 1) return arrays;
  NamedArrays own = from_rank_zero(group, arrays);

  Parcel parcels;
  Group::Sizes sizes;
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::int64_t before = parcels.bytes().numel();
    parcels.put(arrays_under(std::to_string(rank), differences));
    sizes.push_back(parcels.bytes().numel() - before);
  }
  const NamedArrays changes = Parcel::open(group.scatter(parcels.bytes(), 0, 0, sizes));
  for (const auto& [name, array] : arrays_under("own", changes)) own[name] = array;
  for (const auto& [name, marker] : arrays_under("absent", changes)) own.erase(name);
  return own;
}

}  // namespace lockstep::detail
