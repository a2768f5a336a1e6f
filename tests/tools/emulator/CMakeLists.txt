# Planted defects, which the emulator in src/ must catch, and its layouts beside CuTe's.
if(LAYERTAP_EMULATE_CUDA)
  lt_add_suite(emulator lt_emulator)
  target_sources(test_emulator PRIVATE test_planted.cpp)

  find_package(CUDAToolkit QUIET)
  if(LAYERTAP_CUTLASS AND CUDAToolkit_FOUND)
    add_library(lt_cute_layouts STATIC cute_layouts.cpp)
    target_compile_features(lt_cute_layouts PRIVATE cxx_std_17)
    # From CUDA 13 on, libcu++ is in a folder of its own.
    list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE libcu_folders)
    target_include_directories(lt_cute_layouts SYSTEM PRIVATE ${LAYERTAP_CUTLASS}
                               ${CUDAToolkit_INCLUDE_DIRS} ${libcu_folders})
    target_sources(test_emulator PRIVATE test_against_cute.cpp)
    target_link_libraries(test_emulator PRIVATE lt_cute_layouts)
  endif()
endif()
