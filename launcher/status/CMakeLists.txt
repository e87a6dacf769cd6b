target_sources(lockstep_command PRIVATE command.cpp views.cpp)
