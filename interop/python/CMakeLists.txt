find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 2.10 CONFIG REQUIRED)

pybind11_add_module(lockstep_python NO_EXTRAS native.cpp)
set_target_properties(lockstep_python PROPERTIES OUTPUT_NAME _native INSTALL_RPATH "$ORIGIN/lib")
target_include_directories(lockstep_python SYSTEM PRIVATE ${LOCKSTEP_DLPACK_INCLUDE_DIR})
target_link_libraries(lockstep_python PRIVATE lockstep)

if(SKBUILD)
  if(NOT SKBUILD_PROJECT_VERSION VERSION_EQUAL PROJECT_VERSION)
    message(FATAL_ERROR "pyproject.toml has version ${SKBUILD_PROJECT_VERSION}, not ${PROJECT_VERSION}")
  endif()
  # A wheel has no symbolic links, so the library's file must bear its SONAME.
  set_target_properties(lockstep PROPERTIES VERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
  install(TARGETS lockstep lockstep_command
          LIBRARY COMPONENT python NAMELINK_SKIP
          RUNTIME COMPONENT python)
  install(TARGETS lockstep_python DESTINATION . COMPONENT python)
endif()
