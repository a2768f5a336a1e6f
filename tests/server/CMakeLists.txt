# The server with faults that a test can bring on; see rigged/faults.h.
add_executable(rigged-server rigged/faults.c ${PROJECT_SOURCE_DIR}/server/main.c)
set_target_properties(rigged-server PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(rigged-server PRIVATE -Wno-missing-prototypes)
target_link_libraries(rigged-server PRIVATE lt_server)
foreach(function malloc calloc realloc aligned_alloc lt_engine_open lt_identify_weights
                 lt_job_prepare)
  target_link_options(rigged-server PRIVATE LINKER:--wrap=${function})
endforeach()

lt_add_suite(server lt_server lt_client lt_test_server lt_test_fixture)
find_package(OpenSSL REQUIRED)
target_sources(test_server PRIVATE ../engine/hub/mock_hub.c)
target_link_libraries(test_server PRIVATE OpenSSL::SSL)
target_compile_definitions(test_server PRIVATE LT_RIGGED_SERVER="$<TARGET_FILE:rigged-server>")
add_dependencies(test_server rigged-server layertap)

# The emulator is too slow for load, and most of these tests never reach the back end.
set(left_out test_cuda.c)
if(LAYERTAP_EMULATE_CUDA)
  file(GLOB left_out test_*.c)
  list(FILTER left_out EXCLUDE REGEX "test_cuda")
endif()
set_source_files_properties(${left_out} PROPERTIES HEADER_FILE_ONLY ON)
