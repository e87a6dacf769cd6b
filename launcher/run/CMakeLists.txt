target_sources(lockstep_command PRIVATE
  command.cpp flags.cpp
  elastic/meeting.cpp elastic/sighting.cpp elastic/streams.cpp
  job/agent.cpp job/coordinator.cpp job/coordinator_endings.cpp job/inquest.cpp
  job/introduction.cpp job/job.cpp job/local_ranks.cpp job/open_mpi.cpp job/plan.cpp job/roster.cpp
  job/stand_ins.cpp job/stopping.cpp job/world_files.cpp
  system/addresses.cpp system/console.cpp system/cores.cpp system/event_loop.cpp system/guard.cpp
  system/outlet.cpp system/processes.cpp system/scratch.cpp)
target_link_libraries(lockstep_command PRIVATE ZLIB::ZLIB ${CMAKE_DL_LIBS})
lockstep_add_protocol(lockstep_command launch)
