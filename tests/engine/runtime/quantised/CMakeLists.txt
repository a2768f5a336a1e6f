lt_add_suite(quantised lt_runtime lt_test_fixture)
target_sources(test_quantised PRIVATE ../harness.c)
