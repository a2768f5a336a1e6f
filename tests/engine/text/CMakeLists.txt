lt_add_suite(text lt_text)
# test_memory.c makes these fail.
target_link_options(test_text PRIVATE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)

# The tokenizer as a shared library, for compare.py and benchmark.py.
file(CONFIGURE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/for_python.c CONTENT "#include <stddef.h>\n")
add_library(text_for_python MODULE EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/for_python.c)
target_link_libraries(text_for_python PRIVATE -Wl,--whole-archive lt_text -Wl,--no-whole-archive)
