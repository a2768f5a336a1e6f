lt_add_library(lt_base Threads::Threads m ${UTF8PROC_LIBRARY})
target_include_directories(lt_base PUBLIC ${PROJECT_SOURCE_DIR}/engine)
