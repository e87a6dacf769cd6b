# Makes a top-level file or folder includable as <lockstep/ENTRY>, from an include directory that
# holds nothing else. So a layer cannot include one that it has not declared.
function(lockstep_expose entry include_dir_variable)
  get_filename_component(stem ${entry} NAME_WE)
  set(include_dir ${PROJECT_BINARY_DIR}/include/${stem})
  file(MAKE_DIRECTORY ${include_dir}/lockstep)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${entry} ${include_dir}/lockstep/${entry} SYMBOLIC)
  set(${include_dir_variable} ${include_dir} PARENT_SCOPE)
endfunction()

# Sets VARIABLE to the sources in the given folders, but not in their subfolders.
function(lockstep_sources_in variable)
  list(TRANSFORM ARGN APPEND /*.cpp OUTPUT_VARIABLE patterns)
  list(TRANSFORM patterns REPLACE "^\\./" "")
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()

# Makes the object library lockstep_NAME, a part of liblockstep.so, from the sources in FOLDERS.
#
#   USES       the parts whose headers it may include
#   LIBRARIES  what it needs from outside, which no other part sees
function(lockstep_add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;FOLDERS;LIBRARIES")
  set(target lockstep_${name})
  list(TRANSFORM arg_USES PREPEND lockstep_)
  lockstep_sources_in(sources ${arg_FOLDERS})
  add_library(${target} OBJECT ${sources})
  lockstep_compile_by_folder(${target})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    VISIBILITY_INLINES_HIDDEN ON)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>)
  target_link_libraries(${target} PUBLIC ${arg_USES} PRIVATE fmt::fmt ${arg_LIBRARIES})
  target_link_libraries(lockstep PRIVATE ${target})
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_PARTS ${target})
endfunction()

# Declares the current folder as one layer: a part that holds the folder's own sources too.
#
#   HEADERS       what is installed. By default that is every header of the folder itself
#   MORE_HEADERS  what is installed beside those
function(lockstep_add_layer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "USES;FOLDERS;HEADERS;MORE_HEADERS;LIBRARIES")
  lockstep_add_part(${name} USES ${arg_USES} FOLDERS . ${arg_FOLDERS} LIBRARIES ${arg_LIBRARIES})
  lockstep_expose(${name} include_dir)
  target_include_directories(lockstep_${name} PUBLIC ${include_dir})
  target_include_directories(lockstep INTERFACE $<BUILD_INTERFACE:${include_dir}>)

  if(NOT arg_HEADERS)
    file(GLOB arg_HEADERS CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.h)
  endif()
  foreach(header IN LISTS arg_HEADERS arg_MORE_HEADERS)
    get_filename_component(folder ${header} DIRECTORY)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/lockstep/${name}/${folder})
  endforeach()
endfunction()

# Makes TARGET the plugin liblockstep_NAME.so in FOLDER, which the library loads on first use.
function(lockstep_add_plugin target name folder)
  add_library(${target} MODULE ${ARGN})
  lockstep_compile_by_folder(${target})
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME lockstep_${name}
    LIBRARY_OUTPUT_DIRECTORY ${folder}
    VISIBILITY_INLINES_HIDDEN ON)
  target_link_libraries(${target} PRIVATE lockstep fmt::fmt)
  # A symbol that the library does not export would otherwise show only on a machine with GPUs.
  if(NOT LOCKSTEP_SANITIZE)
    target_link_options(${target} PRIVATE LINKER:--no-undefined)
  endif()
endfunction()
