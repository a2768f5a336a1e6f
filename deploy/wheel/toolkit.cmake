# Points CMake at the CUDA toolkit and CUTLASS that pip installed for this build (pyproject.toml).
find_package(Python REQUIRED COMPONENTS Interpreter)

function(lt_find_python_package result name)
  execute_process(COMMAND ${Python_EXECUTABLE} -c
                          "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
                  OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

lt_find_python_package(cutlass cutlass_library)
set(LAYERTAP_CUTLASS ${cutlass}/source/include CACHE PATH "")
if(DEFINED ENV{CUDACXX})
  return()
endif()

# NVIDIA's wheels have lib where nvcc expects lib64, and no library under its plain name.
lt_find_python_package(toolkit nvidia.cu13)
set(CMAKE_CUDA_COMPILER ${toolkit}/bin/nvcc CACHE FILEPATH "")
set(CMAKE_CUDA_FLAGS_INIT "-L\"${toolkit}/lib\"")
set(CUDA_CUDART ${toolkit}/lib/libcudart.so.13 CACHE FILEPATH "")
foreach(library cudart cublas cublasLt)
  set(CUDA_${library}_LIBRARY ${toolkit}/lib/lib${library}.so.13 CACHE FILEPATH "")
endforeach()
