lt_add_library(lt_model lt_ops lt_files ${PCRE2_LIBRARY})

# So that a new family is one file.
file(GLOB types RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/families/types CONFIGURE_DEPENDS
     families/types/*.c)
list(TRANSFORM types REPLACE "(.*)\\.c" "LT_FAMILY(\\1)\n")
list(JOIN types "" types)
file(CONFIGURE OUTPUT generated/family_list.h CONTENT "${types}")
target_include_directories(lt_model PUBLIC ${CMAKE_CURRENT_BINARY_DIR}/generated)
