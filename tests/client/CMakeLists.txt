lt_add_suite(client lt_cli lt_test_server lt_test_fixture)
add_dependencies(test_client layertap layertap_shared)
target_compile_definitions(test_client PRIVATE LT_CMAKE="${CMAKE_COMMAND}"
                           LT_C_COMPILER="${CMAKE_C_COMPILER}" LT_SANITIZE="${LAYERTAP_SANITIZE}")

# The command, noting what it sends.
add_executable(layertap-recorded ${PROJECT_SOURCE_DIR}/client/cli/main.c recorded/record.c)
target_link_libraries(layertap-recorded PRIVATE lt_cli)
target_link_options(layertap-recorded PRIVATE LINKER:--wrap=lt_wire_pack,--wrap=client_take_replica)
set_target_properties(layertap-recorded PROPERTIES EXCLUDE_FROM_ALL ON
                      RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_dependencies(test_client layertap-recorded)

lt_add_folders(python)
