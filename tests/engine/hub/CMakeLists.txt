find_package(OpenSSL REQUIRED)
lt_add_suite(hub lt_hub OpenSSL::SSL)
# harness.c records pauses in place of taking them, and can give a lock to everybody.
target_link_options(test_hub PRIVATE LINKER:--wrap=nanosleep,--wrap=flock)
