# Makes a top-level file or folder includable as <lockstep/ENTRY>, from an include directory that
# holds nothing else. So a layer cannot include one that it has not declared.
function(lockstep_expose entry include_dir_variable)
  get_filename_component(stem ${entry} NAME_WE)
  set(include_dir ${PROJECT_BINARY_DIR}/include/${stem})
  file(MAKE_DIRECTORY ${include_dir}/lockstep)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${include_dir}/lockstep/${entry} SYMBOLIC)
  set(${include_dir_variable} ${include_dir} PARENT_SCOPE)
endfunction()

# Declares the current folder as one layer of the library.
#
#   USES       the layers that it may include
#   HEADERS    its public headers; the others are internal and are not installed
#   SOURCES    what it compiles
#   LIBRARIES  what it needs from outside, which no other layer sees
function(lockstep_add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;HEADERS;SOURCES;LIBRARIES")
  set(target lockstep_${name})
  list(TRANSFORM arg_USES PREPEND lockstep_)
  lockstep_expose(${name} include_dir)

  add_library(${target} OBJECT ${arg_SOURCES})
  lockstep_compile_by_folder(${target})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
  target_include_directories(${target} PUBLIC ${include_dir})
  target_link_libraries(${target} PUBLIC ${arg_USES} PRIVATE fmt::fmt ${arg_LIBRARIES})

  target_link_libraries(lockstep PRIVATE ${target})
  target_include_directories(lockstep INTERFACE $<BUILD_INTERFACE:${include_dir}>)
  foreach(header IN LISTS arg_HEADERS)
    get_filename_component(folder ${header} DIRECTORY)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep/${name}/${folder})
  endforeach()
endfunction()
