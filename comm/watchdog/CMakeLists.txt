target_sources(lockstep_comm PRIVATE
  addresses.cpp census.cpp codec.cpp coordinator.cpp founding.cpp judge.cpp line.cpp registry.cpp
  roster.cpp section.cpp start_guard.cpp status.cpp stream.cpp verdict.cpp vitals.cpp watch.cpp
  watchdog.cpp wording.cpp)
target_link_libraries(lockstep_comm PRIVATE nlohmann_json::nlohmann_json)
