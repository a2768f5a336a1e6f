file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(bench_kernels ${sources})
set_target_properties(bench_kernels PROPERTIES OUTPUT_NAME bench-kernels)
target_link_libraries(bench_kernels PRIVATE lt_cpu)
