# Each NAME.c here is a libFuzzer target, fuzzers/NAME in the build folder. It may call any of the
# project's static libraries. ./dev fuzz also gives it the folder NAME.seeds and the file NAME.dict.

# Sets `result` to the static libraries that `folder` and those below it define, tests aside.
function(lt_find_libraries folder result)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  get_directory_property(children DIRECTORY ${folder} SUBDIRECTORIES)
  list(REMOVE_ITEM children ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/engine/cuda)
  set(found "")
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL "STATIC_LIBRARY")
      list(APPEND found ${target})
    endif()
  endforeach()
  foreach(child IN LISTS children)
    lt_find_libraries(${child} below)
    list(APPEND found ${below})
  endforeach()
  set(${result} ${found} PARENT_SCOPE)
endfunction()

# No fuzzer is aimed at the vector kernels, and clang takes many minutes to instrument them.
foreach(set portable avx2 avx512 neon)
  if(LAYERTAP_FUZZ AND TARGET lt_cpu_${set})
    target_compile_options(lt_cpu_${set} PRIVATE -O0 -fno-sanitize=all -fno-sanitize=fuzzer-no-link)
  endif()
endforeach()

lt_find_libraries(${PROJECT_SOURCE_DIR} libraries)
file(GLOB sources CONFIGURE_DEPENDS *.c)
foreach(source IN LISTS sources)
  get_filename_component(name ${source} NAME_WE)
  if(LAYERTAP_FUZZ)
    add_executable(fuzz_${name} ${source})
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    set_target_properties(fuzz_${name} PROPERTIES OUTPUT_NAME ${name}
                          RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/fuzzers)
  else()
    # Other builds only compile it, so that it is linted and keeps up with the headers.
    add_library(fuzz_${name} OBJECT ${source})
  endif()
  target_include_directories(fuzz_${name} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/tests)
  target_compile_definitions(fuzz_${name} PRIVATE LT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_compile_options(fuzz_${name} PRIVATE -Wno-missing-prototypes)
  target_link_libraries(fuzz_${name} PRIVATE ${libraries})
endforeach()
