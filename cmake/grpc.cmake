# A newer Protobuf has a package that knows its dependencies. Without one, gRPC's finds it.
find_package(Protobuf CONFIG QUIET)
find_package(gRPC CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED COMPONENTS Crypto)

set(LOCKSTEP_PROTOCOL_DIR ${PROJECT_BINARY_DIR}/protocols)
file(MAKE_DIRECTORY ${LOCKSTEP_PROTOCOL_DIR})
add_library(lockstep_grpc INTERFACE IMPORTED)
target_include_directories(lockstep_grpc INTERFACE ${LOCKSTEP_PROTOCOL_DIR})
target_link_libraries(lockstep_grpc INTERFACE gRPC::grpc++)
# gRPC lists Protobuf, which only lockstep_add_protocol needs. In the library it would clash with the
# one that LibTorch brings.
target_link_options(lockstep_grpc INTERFACE LINKER:--as-needed)

add_custom_target(lockstep_protocols)

# Compiles the messages of NAME.proto, in the current folder, into `target`, whose sources include
# them as <NAME.pb.h>. Services need no stubs, since comm/control/rpc.h carries plain bytes.
function(lockstep_add_protocol target name)
  set(stem ${LOCKSTEP_PROTOCOL_DIR}/${name})
  add_custom_command(
    OUTPUT ${stem}.pb.cc ${stem}.pb.h
    COMMAND protobuf::protoc --proto_path=${CMAKE_CURRENT_SOURCE_DIR}
            --cpp_out=${LOCKSTEP_PROTOCOL_DIR} ${name}.proto
    DEPENDS ${name}.proto
    VERBATIM)
  add_custom_target(lockstep_protocol_${name} DEPENDS ${stem}.pb.h)
  add_dependencies(lockstep_protocols lockstep_protocol_${name})
  add_dependencies(${target} lockstep_protocol_${name})

  file(CONFIGURE OUTPUT ${stem}.cc CONTENT "#include <${name}.pb.cc>\n")
  target_sources(${target} PRIVATE ${stem}.cc)
  set_source_files_properties(${stem}.cc TARGET_DIRECTORY ${target} PROPERTIES COMPILE_OPTIONS "-w;-O1")
  target_link_libraries(${target} PRIVATE lockstep_grpc protobuf::libprotobuf)
endfunction()
