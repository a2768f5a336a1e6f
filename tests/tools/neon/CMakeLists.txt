# The Arm kernels, under qemu. On Arm, the other suites run them.
if(NOT LAYERTAP_SANITIZE AND NOT LAYERTAP_EMULATE_CUDA AND NOT TARGET lt_cpu_neon)
  add_test(NAME neon COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run)
  set_tests_properties(neon PROPERTIES SKIP_RETURN_CODE 77)
endif()
