# Hardens the targets that are defined from here on: the server reads requests and files that
# others wrote.
include(CheckPIESupported)
include(CheckSymbolExists)
include(CMakePushCheckState)

check_pie_supported()
add_link_options(LINKER:-z,relro,-z,now,-z,noexecstack)

# Fortified calls need the optimiser, and would hide overflows from a sanitizer.
if(CMAKE_BUILD_TYPE MATCHES "Rel" AND NOT LAYERTAP_SANITIZE)
  set(hardening_flags -fstack-protector-strong)
  cmake_push_check_state()
  set(CMAKE_REQUIRED_FLAGS -O2)
  check_symbol_exists(_FORTIFY_SOURCE stddef.h COMPILER_FORTIFIES)
  cmake_pop_check_state()
  if(NOT COMPILER_FORTIFIES) # Ubuntu's does, at a higher level.
    list(APPEND hardening_flags -D_FORTIFY_SOURCE=2)
  endif()
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:${hardening_flags}>")
endif()
