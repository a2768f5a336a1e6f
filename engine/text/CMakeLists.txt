lt_add_library(lt_text lt_base lt_files ${PCRE2_LIBRARY} ${PROTOBUF_C_LIBRARY})
lt_add_proto(lt_text ${CMAKE_CURRENT_SOURCE_DIR} sentencepiece)
