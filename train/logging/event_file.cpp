#include <array>
#include <bit>
#include <string_view>

#include <lockstep/train/logging/event_file.h>

namespace lockstep::detail {
namespace {

template <class Number>
std::string little_endian(Number number) {
  static_assert(std::endian::native == std::endian::little);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

/// A protobuf message, built field by field.
class ProtoMessage {
 public:
  ProtoMessage& integer(int field, std::uint64_t value) { return add(field, 0, varint(value)); }
  ProtoMessage& float64(int field, double value) { return add(field, 1, little_endian(value)); }
  ProtoMessage& float32(int field, float value) { return add(field, 5, little_endian(value)); }
  ProtoMessage& text(int field, std::string_view value) {
    return add(field, 2, varint(value.size()).append(value));
  }
  ProtoMessage& message(int field, const ProtoMessage& value) { return text(field, value.bytes_); }

  const std::string& bytes() const { return bytes_; }

 private:
  static std::string varint(std::uint64_t value) {
    std::string bytes;
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    return bytes + static_cast<char>(value);
  }

  ProtoMessage& add(int field, int wire_type, std::string_view payload) {
    bytes_.append(varint(field << 3 | wire_type)).append(payload);
    return *this;
  }

  std::string bytes_;
};

// Numbers from TensorBoard's event.proto and summary.proto.
constexpr int event_wall_time = 1;
constexpr int event_step = 2;
constexpr int event_file_version = 3;
constexpr int event_summary = 5;
constexpr int event_session_log = 7;
constexpr int session_log_status = 1;
constexpr int status_start = 1;
constexpr int summary_value = 1;
constexpr int value_tag = 1;
constexpr int value_simple_value = 2;

/// CRC-32C, which is not zlib's CRC-32, scrambled as TFRecord asks.
std::string masked_crc(std::string_view bytes) {
  static constexpr auto table = [] {
    std::array<std::uint32_t, 256> remainders{};
    for (std::uint32_t byte = 0; byte < remainders.size(); ++byte) {
      std::uint32_t crc = byte;
      for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc % 2 * 0x82F63B78);
      remainders[byte] = crc;
    }
    return remainders;
  }();
  std::uint32_t crc = ~0U;
  for (const unsigned char byte : bytes) crc = (crc >> 8) ^ table[(crc ^ byte) & 0xFF];
  return little_endian(std::rotr(~crc, 15) + 0xA282EAD8);
}

std::string framed(const ProtoMessage& event) {
  const std::string length = little_endian<std::uint64_t>(event.bytes().size());
  return length + masked_crc(length) + event.bytes() + masked_crc(event.bytes());
}

ProtoMessage event_at(double time) { return ProtoMessage().float64(event_wall_time, time); }

}  // namespace

std::string event_file_start(double time) {
  const auto started = ProtoMessage().integer(session_log_status, status_start);
  return framed(event_at(time).text(event_file_version, "brain.Event:2")) +
         framed(event_at(time).message(event_session_log, started));
}

std::string event_record(const MetricPoint& point) {
  const auto value = ProtoMessage()
                         .text(value_tag, point.name)
                         .float32(value_simple_value, static_cast<float>(point.value));
  return framed(event_at(point.time)
                    .integer(event_step, point.step)
                    .message(event_summary, ProtoMessage().message(summary_value, value)));
}

}  // namespace lockstep::detail
