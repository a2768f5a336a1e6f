lt_add_suite(runtime lt_runtime lt_test_fixture)

# The CPU's bit properties, on a CUDA back end that promises them too.
if(LAYERTAP_EMULATE_CUDA)
  add_test(NAME invariance COMMAND test_runtime "--filter=@(random_requests|recurrent|sharing|steps)/!(every_projection*)"
           --tap=${CMAKE_BINARY_DIR}/results/invariance.tap)
  set_tests_properties(invariance PROPERTIES ENVIRONMENT LAYERTAP_BATCH_INVARIANT=1)
endif()

lt_add_folders(gradients quantised)
