lockstep_expose(launcher launcher_include)

lockstep_sources_in(sources . bench doctor run run/job run/system status)
add_executable(lockstep_command ${sources})
lockstep_compile_by_folder(lockstep_command)
file(RELATIVE_PATH libraries_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_target_properties(lockstep_command PROPERTIES
  OUTPUT_NAME lockstep
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin
  INSTALL_RPATH "$ORIGIN/${libraries_from_bin}"
  INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(lockstep_command PRIVATE ${launcher_include})
# It spends its time waiting, so optimising it further would only slow the build.
target_compile_options(lockstep_command PRIVATE -O1)
# It has its own copy of base and control, which are no part of the library's interface.
target_link_libraries(lockstep_command PRIVATE
  lockstep_base lockstep_control lockstep
  CLI11::CLI11 fmt::fmt MPI::MPI_CXX nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS lockstep_command)

add_subdirectory(run)
