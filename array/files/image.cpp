#include <lockstep/array/files/decoders.h>
#include <lockstep/array/files/formats.h>
#include <lockstep/array/files/image.h>

namespace lockstep {
namespace {

/// A small file can claim any size.
Array allocate_pixels(std::uint64_t height, std::uint64_t width) {
  constexpr std::uint64_t most_pixels = 1 << 28;
  if (height * width > most_pixels) {
    detail::fail("an image of {} x {} pixels is above the limit of {}. Scale it down", width,
                 height, most_pixels);
  }
  return Array::empty({static_cast<std::int64_t>(height), static_cast<std::int64_t>(width), 3},
                      Dtype::uint8);
}

}  // namespace

Array load_image(const std::filesystem::path& path) {
  using namespace detail;
  return naming_file(path, [&] {
    const std::string start = file_contents(path, 8);
    const bool is_png = start.starts_with("\x89PNG");
    if (!is_png && !start.starts_with("\xff\xd8\xff")) {
      refuse_known_impostors(start, "a JPEG or PNG image");
      fail("this is not a JPEG or PNG image: it starts with '{}'. Convert it, or remove it",
           printable(start));
    }
    const auto& images = decoder<ImageDecoder>();
    return (is_png ? images.png : images.jpeg)(file_contents(path), allocate_pixels)
        .permute({2, 0, 1});
  });
}

}  // namespace lockstep
