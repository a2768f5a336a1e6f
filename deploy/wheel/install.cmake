# What the Python package holds beside its Python, under layertap_programs/.
install(TARGETS layertap layertap-server COMPONENT wheel)
install(DIRECTORY ${CMAKE_BINARY_DIR}/client/share DESTINATION ${SKBUILD_DATA_DIR} COMPONENT wheel)
set_target_properties(layertap layertap-server PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(TARGET lt_cuda)
  install(TARGETS lt_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/layertap COMPONENT wheel)
  # pip's toolkit is in a temporary folder, which anyone could make again and fill.
  if(NOT DEFINED ENV{CUDACXX})
    set_target_properties(lt_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF)
  endif()
endif()
