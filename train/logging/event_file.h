// The bytes of TensorBoard's event files: TFRecord frames, each around one protobuf `Event`.
#pragma once

#include <cstdint>
#include <string>

namespace lockstep::detail {

struct MetricPoint {
  std::int64_t step;
  std::string name;
  double value;
  double time;  ///< In seconds since 1970.
};

/// What a file starts with. A TensorBoard that is watching forgets the files before it.
std::string event_file_start(double time);
std::string event_record(const MetricPoint&);

}  // namespace lockstep::detail
