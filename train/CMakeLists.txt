lockstep_add_layer(train
  USES reducer
  HEADERS arrays.h dataset.h evaluation.h loader.h metrics.h mnist.h options.h program.h run.h
          sampler.h text.h trace.h state/saved_state.h state/stop.h
  SOURCES arrays.cpp batch_prefetcher.cpp evaluation.cpp event_file.cpp finite_check.cpp flags.cpp
          loader.cpp loss_log.cpp metrics.cpp mnist.cpp outputs.cpp process_status.cpp program.cpp
          progress.cpp rank_zero.cpp report.cpp run.cpp run_log.cpp sampler.cpp text.cpp
          time_split.cpp trace.cpp state/exchange.cpp state/folder.cpp state/folder_lock.cpp
          state/format.cpp state/parameter_names.cpp state/parts.cpp state/restart_record.cpp
          state/saved_state.cpp state/stop_signals.cpp
  LIBRARIES CLI11::CLI11 nlohmann_json::nlohmann_json ZLIB::ZLIB)
