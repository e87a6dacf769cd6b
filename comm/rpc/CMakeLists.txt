target_sources(lockstep_comm PRIVATE connection.cpp identity.cpp secret.cpp)
target_link_libraries(lockstep_comm PRIVATE lockstep_grpc OpenSSL::Crypto)
