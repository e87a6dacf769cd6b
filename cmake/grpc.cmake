# Debian's gRPCConfig.cmake demands the plug-ins of every language, so pkg-config finds it.
find_package(PkgConfig REQUIRED)
pkg_check_modules(LOCKSTEP_GRPC REQUIRED IMPORTED_TARGET grpc++ protobuf)
find_program(LOCKSTEP_PROTOC protoc HINTS ${LOCKSTEP_GRPC_protobuf_PREFIX}/bin REQUIRED)
find_program(LOCKSTEP_GRPC_PLUGIN grpc_cpp_plugin HINTS ${LOCKSTEP_GRPC_grpc++_PREFIX}/bin REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

set(LOCKSTEP_PROTOCOL_DIR ${PROJECT_BINARY_DIR}/protocols)
file(MAKE_DIRECTORY ${LOCKSTEP_PROTOCOL_DIR})
add_library(lockstep_grpc INTERFACE IMPORTED)
target_include_directories(lockstep_grpc INTERFACE ${LOCKSTEP_PROTOCOL_DIR})
target_link_libraries(lockstep_grpc INTERFACE PkgConfig::LOCKSTEP_GRPC)

add_custom_target(lockstep_protocols)

# Compiles the messages and services of NAME.proto, in the current folder, into `target`. Sources
# that link lockstep_grpc include them as <NAME.grpc.pb.h>.
function(lockstep_add_protocol target name)
  set(stem ${LOCKSTEP_PROTOCOL_DIR}/${name})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h ${stem}.grpc.pb.cc ${stem}.grpc.pb.h
    COMMAND ${LOCKSTEP_PROTOC} --proto_path=${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out=${LOCKSTEP_PROTOCOL_DIR} --grpc_out=${LOCKSTEP_PROTOCOL_DIR}
            --plugin=protoc-gen-grpc=${LOCKSTEP_GRPC_PLUGIN} ${name}.proto
    DEPENDS ${name}.proto
    VERBATIM)
  add_custom_target(lockstep_protocol_${name} DEPENDS ${stem}.grpc.pb.h)
  add_dependencies(lockstep_protocols lockstep_protocol_${name})
  add_dependencies(${target} lockstep_protocol_${name})

  file(CONFIGURE OUTPUT ${stem}.cc CONTENT "#include <${name}.pb.cc>\n#include <${name}.grpc.pb.cc>\n")
  target_sources(${target} PRIVATE ${stem}.cc)
  set_source_files_properties(${stem}.cc TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS "-w;-O1")
  target_link_libraries(${target} PRIVATE lockstep_grpc)
endfunction()
