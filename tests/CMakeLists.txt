find_library(CRITERION_LIBRARY criterion REQUIRED)
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/results)

# The emulated build leaves these out: they would only repeat what they do in the plain one.
set(suites_without_cuda base client cpu demo files hub model ops text)

# A Criterion suite, suites/NAME in the build folder, of every C file in the current folder, linked
# to the remaining arguments.
function(lt_add_suite name)
  file(GLOB sources CONFIGURE_DEPENDS *.c)
  add_executable(test_${name} ${sources})
  set_target_properties(test_${name} PROPERTIES OUTPUT_NAME ${name}
                        RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/suites)
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(test_${name} PRIVATE LT_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                             LT_BUILD_DIR="${CMAKE_BINARY_DIR}")
  target_compile_options(test_${name} PRIVATE $<$<COMPILE_LANGUAGE:C>:-Wno-missing-prototypes>)
  target_link_libraries(test_${name} PRIVATE ${CRITERION_LIBRARY} ${ARGN})
  if(LAYERTAP_EMULATE_CUDA AND name IN_LIST suites_without_cuda)
    set_target_properties(test_${name} PROPERTIES EXCLUDE_FROM_ALL ON)
  else()
    add_test(NAME ${name} COMMAND test_${name} --tap=${CMAKE_BINARY_DIR}/results/${name}.tap)
  endif()
endfunction()

file(GLOB folders RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} CONFIGURE_DEPENDS * engine/* dev/* tools/*)
lt_add_folders(${folders})
