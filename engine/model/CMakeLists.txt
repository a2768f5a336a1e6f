find_library(PCRE2_LIBRARY pcre2-8 REQUIRED)
lt_add_library(lt_model lt_ops lt_files ${PCRE2_LIBRARY})
