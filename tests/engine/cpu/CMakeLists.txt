file(GLOB properties CONFIGURE_DEPENDS properties/*.c)
lt_add_suite(cpu lt_cpu)
target_sources(test_cpu PRIVATE ${properties})
