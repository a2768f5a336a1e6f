# The loader, which always builds, and the module that it opens: compiled by nvcc, or for tests by
# the C++ compiler against the emulator in tests/tools/emulator.
set(LAYERTAP_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO if there is a toolkit")
set(LAYERTAP_CUDA_ARCHITECTURES "" CACHE STRING
    "Compute capabilities to compile for, as in 90; by default 80, 89, 90 and the toolkit's newer ones")
find_path(LAYERTAP_CUTLASS cutlass/gemm/kernel/default_gemm_grouped.h
          HINTS ${PROJECT_SOURCE_DIR}/.tools/cutlass/cutlass_library/source/include
          DOC "CUTLASS's include folder; ./dev build fetches one")

# bfloat16 on tensor cores needs 8.0. Code for 9.0 and later is compiled apart, so that libcu++ can
# use TMA there. The PTX of 8.0 serves any card that is not listed.
function(lt_cuda_code_flags result with_tma)
  set(architectures ${LAYERTAP_CUDA_ARCHITECTURES})
  if(NOT architectures)
    set(architectures 80 89 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND architectures 100 120)
    endif()
  endif()
  set(older compute_80)
  foreach(architecture IN LISTS architectures)
    if(with_tma AND architecture GREATER_EQUAL 90)
      list(APPEND newer sm_${architecture})
    else()
      string(APPEND older ,sm_${architecture})
    endif()
  endforeach()
  set(flags "--generate-code=arch=compute_80,code=[${older}]")
  if(newer)
    list(JOIN newer "," newer)
    list(APPEND flags "--generate-code=arch=compute_90,code=[${newer}]")
  endif()
  set(${result} ${flags} PARENT_SCOPE)
endfunction()

set(with_toolkit OFF)
if(LAYERTAP_CUDA AND NOT LAYERTAP_EMULATE_CUDA)
  include(CheckLanguage)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  # Left alone, nvcc would take the system's compiler, and with it another C library than conda's.
  if(builds_in_conda AND DEFINED ENV{CXX} AND NOT CMAKE_CUDA_HOST_COMPILER)
    find_program(CMAKE_CUDA_HOST_COMPILER $ENV{CXX})
  endif()
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    find_package(CUDAToolkit 11.8 QUIET)
  endif()
  if(CUDAToolkit_FOUND AND TARGET CUDA::cublas)
    set(with_toolkit ON)
    if(NOT LAYERTAP_CUTLASS)
      message(FATAL_ERROR "The CUDA module needs CUTLASS's headers. Fetch them with ./dev cutlass, "
              "or set LAYERTAP_CUTLASS to their folder, or LAYERTAP_CUDA to OFF")
    endif()
  elseif(LAYERTAP_CUDA STREQUAL "AUTO")
    message(STATUS "Building without CUDA: found no nvcc 11.8 or later with cuBLAS")
  else()
    message(FATAL_ERROR "LAYERTAP_CUDA needs nvcc 11.8 or later on PATH, with cuBLAS")
  endif()
endif()

# NVIDIA documents that these can leave stale values in registers after nested divergence. Whatever
# makes a release builds the target `releasable` too.
add_custom_target(releasable)
if(with_toolkit AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8 AND
   CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.2.86)
  string(CONCAT fault "nvcc ${CMAKE_CUDA_COMPILER_VERSION} can miscompile kernels. Build in a new "
         "folder with CUDA 13.2 Update 2 or later, or with one before 12.8")
  message(WARNING "${fault}")
  add_custom_command(TARGET releasable POST_BUILD COMMAND ${CMAKE_COMMAND} -E echo "${fault}"
                     COMMAND ${CMAKE_COMMAND} -E false VERBATIM)
endif()

# The emulated module has another name, so that no ordinary build can load it.
set(module_name layertap-cuda)
if(LAYERTAP_EMULATE_CUDA)
  set(module_name layertap-cuda-emulated)
endif()

file(RELATIVE_PATH from_programs ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/layertap)
add_library(lt_cuda_loader STATIC loader.c)
target_link_libraries(lt_cuda_loader PUBLIC lt_base ${CMAKE_DL_LIBS})
target_compile_definitions(lt_cuda_loader PRIVATE LT_CUDA_MODULE="${module_name}.so"
                           LT_CUDA_INSTALLED_FOLDER="${from_programs}"
                           LT_CUDA_BUILT=$<OR:$<BOOL:${with_toolkit}>,$<BOOL:${LAYERTAP_EMULATE_CUDA}>>
                           LT_CUDA_EMULATED=$<BOOL:${LAYERTAP_EMULATE_CUDA}>)
if(NOT with_toolkit AND NOT LAYERTAP_EMULATE_CUDA)
  return()
endif()

file(GLOB host_sources CONFIGURE_DEPENDS host/*.c)
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cu)
add_library(lt_cuda MODULE ${host_sources} ${kernel_sources})
set_target_properties(lt_cuda PROPERTIES OUTPUT_NAME ${module_name} PREFIX ""
                      C_VISIBILITY_PRESET hidden CXX_VISIBILITY_PRESET hidden
                      CUDA_VISIBILITY_PRESET hidden)
target_link_libraries(lt_cuda PRIVATE lt_ops)
add_dependencies(lt_cuda_loader lt_cuda)
target_link_options(lt_cuda PRIVATE LINKER:--exclude-libs,ALL)
if(NOT LAYERTAP_SANITIZE) # clang leaves a sanitizer's runtime to the executable
  target_link_options(lt_cuda PRIVATE LINKER:--no-undefined)
endif()

# The test suites are a folder down, and look for the module beside themselves.
if(LAYERTAP_TESTS)
  file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/suites)
  file(CREATE_LINK ../${module_name}.so ${CMAKE_BINARY_DIR}/suites/${module_name}.so SYMBOLIC)
endif()

if(LAYERTAP_EMULATE_CUDA)
  set_source_files_properties(${kernel_sources} PROPERTIES LANGUAGE CXX)
  target_link_libraries(lt_cuda PRIVATE lt_emulator)
  return()
endif()

# --fmad=false is nvcc's -ffp-contract=off; CUTLASS's float32 kernel does need its sums fused. Line
# numbers are for compute-sanitizer's reports.
lt_cuda_code_flags(code_flags OFF)
lt_cuda_code_flags(tma_code_flags ON)
set(own_flags --fmad=false --generate-line-info)
set_source_files_properties(${kernel_sources} PROPERTIES COMPILE_OPTIONS "${own_flags};${code_flags}")
set_source_files_properties(kernels/epilogue.cu PROPERTIES
                            COMPILE_OPTIONS "${own_flags};${tma_code_flags}")
target_sources(lt_cuda PRIVATE cutlass/products.cu)
set_source_files_properties(cutlass/products.cu PROPERTIES
                            COMPILE_OPTIONS "--expt-relaxed-constexpr;${code_flags}")
target_include_directories(lt_cuda SYSTEM PRIVATE ${LAYERTAP_CUTLASS})
# Without compression, five architectures' machine code takes 50 MB.
set(cuda_flags -Xfatbin=-compress-all --compiler-options=-Wall,-Wextra,-Wno-missing-field-initializers)
if(LAYERTAP_WERROR)
  list(APPEND cuda_flags --Werror=all-warnings)
endif()
target_compile_options(lt_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")
set_target_properties(lt_cuda PROPERTIES CUDA_STANDARD 17 CUDA_STANDARD_REQUIRED ON
                      CUDA_RUNTIME_LIBRARY Static INSTALL_RPATH_USE_LINK_PATH ON)
target_include_directories(lt_cuda SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(lt_cuda PRIVATE CUDA::cublas)
install(TARGETS lt_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}/layertap)
