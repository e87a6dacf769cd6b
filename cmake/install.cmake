# What a user's build sees: the library's name and version, and the files that describe them.
include(CMakePackageConfigHelpers)

# Sources keep compiling against every later version. Binaries do not keep running with one, since
# a minor version may add a field to an options struct. So each has its own SONAME, and a program
# stays with the library that it was built for.
write_basic_package_version_file(lockstep-config-version.cmake COMPATIBILITY AnyNewerVersion)
set_target_properties(lockstep PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  INSTALL_RPATH_USE_LINK_PATH ON)
# A project in C or Fortran alone has no compiler to ask this of.
target_compile_features(lockstep INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
include(cmake/cxx_runtime.cmake)

# A .mod file serves one compiler only, so the target that links this one compiles the module.
add_library(lockstep_fortran_source INTERFACE)
add_library(lockstep::fortran ALIAS lockstep_fortran_source)
set_target_properties(lockstep_fortran_source PROPERTIES EXPORT_NAME fortran)
target_link_libraries(lockstep_fortran_source INTERFACE lockstep)
target_sources(lockstep_fortran_source INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/interop/lockstep.f90>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}/lockstep/interop/lockstep.f90>)

install(TARGETS lockstep lockstep_fortran_source EXPORT lockstep
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES lockstep.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep)
install(FILES scripts/lockstep_gdb.py DESTINATION ${CMAKE_INSTALL_DATADIR}/lockstep)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)

# Every dependency is private to the shared library, so the exported targets are the whole package.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/lockstep)
install(EXPORT lockstep NAMESPACE lockstep:: FILE lockstep-config.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/lockstep-config-version.cmake DESTINATION ${package_dir})

# All its paths start from the file itself, so the prefix may move.
file(RELATIVE_PATH prefix_from_pc ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
string(REGEX REPLACE "/$" "" prefix_from_pc ${prefix_from_pc})
file(RELATIVE_PATH libdir_from_prefix ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH includedir_from_prefix ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/lockstep.pc.in lockstep.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/lockstep.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/package_deb.cmake)
endif()
