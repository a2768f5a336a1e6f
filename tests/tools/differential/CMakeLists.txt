# A quick round of random requests. It calls the server from outside, so the plain build's is enough.
if(NOT LAYERTAP_SANITIZE AND NOT LAYERTAP_EMULATE_CUDA)
  add_test(NAME differential COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${CMAKE_BINARY_DIR} 1 144)
endif()
