// JPEG by libjpeg, and PNG by libspng.

// clang-format off
#include <cstdio>  // jpeglib.h needs it first.
#include <jpeglib.h>
#include <jerror.h>
// clang-format on
#include <spng.h>

#include <array>

#include <lockstep/array/files/decoders.h>

namespace lockstep::detail {
namespace {

[[noreturn]] void refuse_image(const char* reason) {
  fail("the image cannot be decoded ({}). Replace it, or remove it", reason);
}

[[noreturn]] void on_jpeg_error(j_common_ptr state) {
  std::array<char, JMSG_LENGTH_MAX> text{};
  state->err->format_message(state, text.data());
  refuse_image(text.data());
}

/// libjpeg only warns of missing or corrupt data, and goes on with grey. The warnings that pass
/// here are common in photographs, and lose no pixel.
void on_jpeg_message(j_common_ptr state, int level) {
  const int code = state->err->msg_code;
  const bool is_harmless = code == JWRN_EXTRANEOUS_DATA || code == JWRN_JFIF_MAJOR ||
                           code == JWRN_ADOBE_XFORM || code == JWRN_NOT_SEQUENTIAL;
  if (level < 0 && !is_harmless) on_jpeg_error(state);
}

Array decode_jpeg(std::string_view bytes, ImageDecoder::Allocate allocate) {
  jpeg_error_mgr errors{};
  jpeg_decompress_struct state{};
  state.err = jpeg_std_error(&errors);
  errors.error_exit = on_jpeg_error;
  errors.emit_message = on_jpeg_message;
  const std::unique_ptr<jpeg_decompress_struct, void (*)(j_decompress_ptr)> its_memory(
      &state, jpeg_destroy_decompress);
  jpeg_create_decompress(&state);
  jpeg_mem_src(&state, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_read_header(&state, TRUE);
  Array pixels = allocate(state.image_height, state.image_width);
  const bool is_cmyk = state.out_color_space == JCS_CMYK;
  if (!is_cmyk) state.out_color_space = JCS_RGB;
  jpeg_start_decompress(&state);

  const std::size_t width = state.output_width;
  std::vector<JSAMPLE> inks(4 * width);
  while (state.output_scanline < state.output_height) {
    JSAMPLE* row = pixels.data<JSAMPLE>() + 3 * width * state.output_scanline;
    JSAMPLE* decoded = is_cmyk ? inks.data() : row;
    jpeg_read_scanlines(&state, &decoded, 1);
    // libjpeg does not convert inks to light. Files store them inverted, as Adobe's programs do.
    for (std::size_t i = 0; is_cmyk && i < 3 * width; ++i) {
      const JSAMPLE* pixel = &inks[i / 3 * 4];
      row[i] = static_cast<JSAMPLE>((pixel[i % 3] * pixel[3] + 127) / 255);
    }
  }
  return pixels;
}

Array decode_png(std::string_view bytes, ImageDecoder::Allocate allocate) {
  const auto check = [](int status) {
    if (status != 0) refuse_image(spng_strerror(status));
  };
  const std::unique_ptr<spng_ctx, void (*)(spng_ctx*)> state(spng_ctx_new(0), spng_ctx_free);
  check(spng_set_png_buffer(state.get(), bytes.data(), bytes.size()));
  spng_ihdr header{};
  check(spng_get_ihdr(state.get(), &header));
  Array pixels = allocate(header.height, header.width);
  check(spng_decode_image(state.get(), pixels.data(), pixels.nbytes(), SPNG_FMT_RGB8, 0));
  return pixels;
}

}  // namespace

extern "C" const ImageDecoder lockstep_decoder{decode_jpeg, decode_png};

}  // namespace lockstep::detail
