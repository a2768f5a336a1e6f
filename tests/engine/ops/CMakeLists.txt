lt_add_suite(ops lt_op_cases lt_cpu lt_files)
