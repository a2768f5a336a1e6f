lt_add_suite(files lt_files)
