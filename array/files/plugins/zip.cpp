// Zip archives, by libzip.
#include <zip.h>

#include <utility>

#include <lockstep/array/files/decoders.h>

namespace lockstep::detail {
namespace {

[[noreturn]] void refuse_archive(zip_error_t* error) {
  fail("the zip archive is damaged or cut off ({}). Copy or save it again",
       zip_error_strerror(error));
}

class Member final : public ZipMember {
 public:
  Member(zip_t* archive, const zip_stat_t& entry)
      : archive_(archive), index_(entry.index), remaining_(entry.size) {}

  std::uint64_t remaining() const override { return remaining_; }

  void read(void* destination, std::size_t count) override {
    if (!file_) file_.reset(zip_fopen_index(archive_, index_, 0));
    if (!file_) refuse_archive(zip_get_error(archive_));
    remaining_ -= count;
    // libzip compares the checksum when a read finds the end.
    char beyond = 0;
    if (std::cmp_not_equal(zip_fread(file_.get(), destination, count), count) ||
        (remaining_ == 0 && zip_fread(file_.get(), &beyond, 1) != 0)) {
      refuse_archive(zip_file_get_error(file_.get()));
    }
  }

 private:
  zip_t* archive_;
  zip_uint64_t index_;
  std::uint64_t remaining_;
  std::unique_ptr<zip_file_t, int (*)(zip_file_t*)> file_{nullptr, zip_fclose};
};

void for_each_member(const std::string& file,
                     const std::function<void(const std::string&, ZipMember&)>& visit) {
  int code = 0;
  const std::unique_ptr<zip_t, void (*)(zip_t*)> archive(zip_open(file.c_str(), ZIP_RDONLY, &code),
                                                         zip_discard);
  if (!archive) {
    zip_error_t error;
    zip_error_init_with_code(&error, code);
    const std::unique_ptr<zip_error_t, void (*)(zip_error_t*)> its_text(&error, zip_error_fini);
    refuse_archive(&error);
  }
  for (zip_int64_t index = 0; index < zip_get_num_entries(archive.get(), 0); ++index) {
    zip_stat_t entry;
    if (zip_stat_index(archive.get(), index, 0, &entry) != 0)
      refuse_archive(zip_get_error(archive.get()));
    Member member(archive.get(), entry);
    visit(entry.name, member);
  }
}

}  // namespace

extern "C" const ZipDecoder lockstep_decoder{for_each_member};

}  // namespace lockstep::detail
