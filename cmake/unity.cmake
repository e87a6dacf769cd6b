# Most of the time of the compiler, and nearly all of clang-tidy's, goes into reading the same
# standard headers again. So a target's sources are compiled together, folder by folder, and
# file-local names must be distinct within a folder.
option(LOCKSTEP_UNITY "Compile the sources of a folder as one" ON)
set(LOCKSTEP_UNITY_EXCEPT "" CACHE STRING "A pattern of the sources to compile alone all the same")

function(lockstep_group_sources target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(home ${target} SOURCE_DIR)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${home})
    if(LOCKSTEP_UNITY_EXCEPT AND source MATCHES "${LOCKSTEP_UNITY_EXCEPT}")
      continue()
    endif()
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

function(lockstep_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${LOCKSTEP_UNITY} UNITY_BUILD_MODE GROUP)
  # Other folders may still add sources.
  cmake_language(EVAL CODE
    "cmake_language(DEFER DIRECTORY [[${PROJECT_SOURCE_DIR}]] CALL lockstep_group_sources ${target})")
endfunction()
