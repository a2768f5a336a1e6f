lt_add_suite(base lt_files)
