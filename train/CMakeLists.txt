lockstep_add_layer(train
  USES reducer
  HEADERS dataset.h evaluation.h loader.h mnist.h options.h program.h run.h sampler.h text.h
          state/saved_state.h state/stop.h
  SOURCES evaluation.cpp flags.cpp loader.cpp loss_log.cpp mnist.cpp process_status.cpp
          program.cpp progress.cpp rank_zero.cpp report.cpp run.cpp run_log.cpp sampler.cpp
          text.cpp state/exchange.cpp state/folder.cpp state/format.cpp state/parts.cpp
          state/saved_state.cpp state/stop_signals.cpp
  LIBRARIES CLI11::CLI11 nlohmann_json::nlohmann_json ZLIB::ZLIB)

target_sources(lockstep_train PRIVATE
  arrays.cpp batch_prefetcher.cpp event_file.cpp metrics.cpp)
install(FILES arrays.h metrics.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep/train)
