// Datasets of HDF5 files. A NetCDF-4 file is one, with a dataset for each variable.
#include <hdf5.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <optional>

#include <lockstep/array/files/decoders.h>
#include <lockstep/array/files/formats.h>

namespace lockstep::detail {
namespace {

/// Held for every call of the library, which is often built without locks of its own. It also keeps
/// the library from printing its errors.
class Session {
 public:
  Session() : lock_(mutex()) {
    H5Eget_auto2(H5E_DEFAULT, &printer_, &printer_data_);
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  }
  Session(const Session&) = delete;
  ~Session() { H5Eset_auto2(H5E_DEFAULT, printer_, printer_data_); }

 private:
  static std::recursive_mutex& mutex() {
    static std::recursive_mutex only;
    return only;
  }

  std::scoped_lock<std::recursive_mutex> lock_;
  H5E_auto2_t printer_ = nullptr;
  void* printer_data_ = nullptr;
};

template <class Result>
Result checked(Result result) {
  if (result >= 0) return result;
  std::string innermost;
  const auto note = [](unsigned /*depth*/, const H5E_error2_t* error, void* text) {
    *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_DOWNWARD, note, &innermost);
  fail("HDF5 cannot read it ({}). It may be damaged, or still open for writing", innermost);
}

/// Owns an identifier of any kind.
class Id {
 public:
  explicit Id(hid_t id) : id_(checked(id)) {}
  Id(const Id&) = delete;
  ~Id() {
    const Session session;
    H5Idec_ref(id_);
  }
  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

hid_t open_file(const std::string& file) {
  return H5Fopen(file.c_str(), H5F_ACC_RDONLY, H5P_DEFAULT);
}

/// The dtype that holds every value of a stored type.
Dtype dtype_for(hid_t type) {
  const std::size_t size = H5Tget_size(type);
  const H5T_class_t kind = H5Tget_class(type);
  if (kind == H5T_FLOAT && size <= 8) return size <= 4 ? Dtype::float32 : Dtype::float64;
  // h5py stores booleans so.
  if (kind == H5T_ENUM && size == 1 && H5Tget_member_index(type, "TRUE") >= 0)
    return Dtype::boolean;
  if (kind == H5T_INTEGER) {
    const bool is_signed = H5Tget_sign(type) != H5T_SGN_NONE;
    if (size == 1 && !is_signed) return Dtype::uint8;
    if (size < (is_signed ? 5 : 4)) return Dtype::int32;
    if (size < (is_signed ? 9 : 8)) return Dtype::int64;
  }
  fail(
      "its elements are not real numbers that an array can hold, but text, records, complex "
      "numbers, uint64 or the like");
}

hid_t memory_type(Dtype dtype) {
  if (dtype == Dtype::float32) return H5T_NATIVE_FLOAT;
  if (dtype == Dtype::float64) return H5T_NATIVE_DOUBLE;
  if (dtype == Dtype::int32) return H5T_NATIVE_INT32;
  return dtype == Dtype::int64 ? H5T_NATIVE_INT64 : H5T_NATIVE_UINT8;
}

/// The attributes by which the CF conventions of NetCDF pack values and mark missing ones.
struct Packing {
  explicit Packing(hid_t dataset)
      : scale(number(dataset, "scale_factor")),
        offset(number(dataset, "add_offset")),
        missing{number(dataset, "_FillValue"), number(dataset, "missing_value")} {}

  static std::optional<double> number(hid_t dataset, const char* name) {
    if (H5Aexists(dataset, name) <= 0) return std::nullopt;
    const Id attribute(H5Aopen(dataset, name, H5P_DEFAULT));
    double value = 0;
    if (H5Sget_simple_extent_npoints(Id(H5Aget_space(attribute))) != 1 ||
        H5Aread(attribute, H5T_NATIVE_DOUBLE, &value) < 0) {
      fail("its attribute {} is not one number", name);
    }
    return value;
  }

  template <class Real>
  void unpack(std::span<Real> values) const {
    if (!scale && !offset && !missing[0] && !missing[1]) return;
    const auto is_missing = [&](Real value) {
      return std::ranges::any_of(
          missing, [=](const auto& mark) { return mark && static_cast<Real>(*mark) == value; });
    };
    for (Real& value : values)
      value = static_cast<Real>(is_missing(value) ? NAN
                                                  : value * scale.value_or(1) + offset.value_or(0));
  }

  std::optional<double> scale;
  std::optional<double> offset;
  std::array<std::optional<double>, 2> missing;
};

class Hdf5Rows final : public RowSource {
 public:
  Hdf5Rows(std::string origin, hid_t dataset)
      : origin_(std::move(origin)),
        dataset_(dataset),
        type_(H5Dget_type(dataset_)),
        packing_(dataset_),
        dtype_(dtype_for(type_)) {
    if (!is_floating(dtype_) && (packing_.scale || packing_.offset)) {
      dtype_ = H5Tget_size(type_) <= 2 ? Dtype::float32 : Dtype::float64;
    }
    const Id space(H5Dget_space(dataset_));
    if (H5Sget_simple_extent_type(space) == H5S_NULL) fail("it has no shape and no values");
    sizes_.resize(checked(H5Sget_simple_extent_ndims(space)));
    H5Sget_simple_extent_dims(space, sizes_.data(), nullptr);
    for (const hsize_t size : sizes_) append_size(shape_, size);
    require_filters();
  }

  Shape shape() const override { return shape_; }
  Dtype dtype() const override { return dtype_; }

  Array rows(std::span<const std::int64_t> indices) const override {
    Array result =
        Array::empty(shape_.empty() ? shape_ : shape_.with(0, std::ssize(indices)), dtype_);
    if (result.numel() == 0) return result;
    const std::size_t row_bytes = result.nbytes() / indices.size();
    naming_file(origin_, [&] {
      const Session session;
      // Consecutive rows are read together, so that a chunk is decompressed once.
      for (std::size_t first = 0, end = 1; first < indices.size(); first = end++) {
        while (end < indices.size() && indices[end] == indices[end - 1] + 1) ++end;
        read(indices[first], end - first, result.data<char>() + first * row_bytes);
      }
    });
    if (dtype_ == Dtype::float32) packing_.unpack(std::span(result.data<float>(), result.numel()));
    if (dtype_ == Dtype::float64) packing_.unpack(std::span(result.data<double>(), result.numel()));
    if (dtype_ != Dtype::boolean) return result;
    return Array::wrap(result.data(), result.shape(), Dtype::uint8).to(Dtype::boolean);
  }

 private:
  void read(hsize_t first, hsize_t count, void* destination) const {
    const Id stored(H5Dget_space(dataset_));
    std::vector<hsize_t> start(sizes_.size());
    std::vector<hsize_t> extent = sizes_;
    if (!sizes_.empty()) {
      start[0] = first;
      extent[0] = count;
      checked(H5Sselect_hyperslab(stored, H5S_SELECT_SET, start.data(), nullptr, extent.data(),
                                  nullptr));
    }
    const Id wanted(H5Screate_simple(static_cast<int>(extent.size()), extent.data(), nullptr));
    const hid_t type = dtype_ == Dtype::boolean ? type_ : memory_type(dtype_);
    checked(H5Dread(dataset_, type, wanted, stored, H5P_DEFAULT, destination));
  }

  /// A missing filter would otherwise show only at the first read, as a plugin that was not found.
  void require_filters() const {
    const Id properties(H5Dget_create_plist(dataset_));
    for (int index = 0; index < H5Pget_nfilters(properties); ++index) {
      std::array<char, 64> name{};
      const H5Z_filter_t filter = H5Pget_filter2(properties, index, nullptr, nullptr, nullptr,
                                                 name.size() - 1, name.data(), nullptr);
      if (H5Zfilter_avail(filter) > 0) continue;
      fail(
          "it is compressed by the filter {} ({}), which this HDF5 lacks. Name its folder in "
          "HDF5_PLUGIN_PATH, or save with gzip",
          filter, printable(name.data()));
    }
  }

  std::string origin_;
  Id dataset_;
  Id type_;
  Packing packing_;
  Dtype dtype_;
  std::vector<hsize_t> sizes_;
  Shape shape_;
};

bool is_dataset(hid_t group, const char* name) {
  const hid_t object = H5Oopen(group, name, H5P_DEFAULT);
  return object >= 0 && H5Iget_type(Id(object)) == H5I_DATASET;
}

std::vector<std::string> list_datasets(const std::string& file) {
  const Session session;
  std::vector<std::string> names;
  const auto note = [](hid_t group, const char* name, const H5L_info_t* /*link*/, void* found) {
    if (is_dataset(group, name)) static_cast<std::vector<std::string>*>(found)->emplace_back(name);
    return 0;
  };
  checked(
      H5Lvisit(Id(open_file(file)), H5_INDEX_NAME, H5_ITER_INC, note, static_cast<void*>(&names)));
  return names;
}

std::shared_ptr<RowSource> open_dataset(const std::string& file, const std::string& name) {
  const Session session;
  const Id opened(open_file(file));  // It stays open for as long as its dataset does.
  if (!is_dataset(opened, name.c_str())) return nullptr;
  // The default cache of 1 MiB holds no chunk of a large field, so each row would decompress it
  // anew.
  const Id access(H5Pcreate(H5P_DATASET_ACCESS));
  checked(H5Pset_chunk_cache(access, 10007, std::size_t{64} << 20, 1));
  return naming_file(fmt::format("'{}'", name), [&] {
    return std::make_shared<Hdf5Rows>(fmt::format("{}, '{}'", file, name),
                                      H5Dopen2(opened, name.c_str(), access));
  });
}

}  // namespace

extern "C" const Hdf5Decoder lockstep_decoder{list_datasets, open_dataset};

}  // namespace lockstep::detail
