lt_add_suite(gradients lt_runtime lt_test_fixture)
target_sources(test_gradients PRIVATE ../harness.c)
