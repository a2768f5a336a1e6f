# The CUDA emulator, which stands in for the toolkit's headers and libraries.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(lt_emulator STATIC ${sources})
target_include_directories(lt_emulator PUBLIC ../include)
target_link_libraries(lt_emulator PUBLIC lt_base)
target_compile_features(lt_emulator PUBLIC cxx_std_17)
set_target_properties(lt_emulator PROPERTIES CXX_VISIBILITY_PRESET hidden)
# Kernels reinterpret memory as vectors, which nvcc allows.
set(cxx_flags -Wall -Wextra -Werror -Wno-missing-field-initializers -Wno-unknown-pragmas
              -ffp-contract=off -fno-strict-aliasing)
target_compile_options(lt_emulator PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
set_source_files_properties(blas.cpp cutlass.cpp ptx.cpp PROPERTIES COMPILE_OPTIONS -O3)
