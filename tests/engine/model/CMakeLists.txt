lt_add_suite(model lt_model lt_cpu lt_test_fixture)
