# Ubuntu 24.04 has no package of gRPC's standard services, so we declare the two that we serve.
set(GRPC_PROTO_DIR ${CMAKE_CURRENT_BINARY_DIR}/standard CACHE INTERNAL "")
configure_file(standard/health.proto ${GRPC_PROTO_DIR}/grpc/health/v1/health.proto COPYONLY)
foreach(version v1 v1alpha)
  configure_file(standard/reflection.proto.in
                 ${GRPC_PROTO_DIR}/grpc/reflection/${version}/reflection.proto @ONLY)
endforeach()

lt_add_library(lt_wire lt_base ${GRPC_LIBRARY} ${GPR_LIBRARY} ${PROTOBUF_C_LIBRARY}
               ${CRYPTO_LIBRARY})
target_include_directories(lt_wire PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
lt_add_proto(lt_wire ${CMAKE_CURRENT_SOURCE_DIR} layertap/v1/trace)
lt_add_proto(lt_wire ${GRPC_PROTO_DIR} grpc/health/v1/health)
