cmake_minimum_required(VERSION 3.18)
project(treadle LANGUAGES CXX)

if(WIN32 AND NOT MINGW)
  message(FATAL_ERROR "Microsoft's compiler cannot build Treadle, whose kernels use GCC's vector extensions. "
      "Install MinGW-w64's GCC, put its g++ on the PATH, and leave the variable CXX unset.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

option(TREADLE_CHECKS "Build the programs of tests/native, which need no Python, in place of the extension" OFF)
option(TREADLE_SIMDE "For those, build only the AVX-512 and AMX paths, in software" OFF)
option(TREADLE_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

# Exactness depends on the compiler neither fusing nor reordering float arithmetic.
set(TREADLE_FLAGS -Wall -Wextra -ffp-contract=off -fno-math-errno)
if(TREADLE_SANITIZE)
  set(SANITIZERS -fsanitize=address,undefined -fno-sanitize-recover=all)
  list(APPEND TREADLE_FLAGS ${SANITIZERS} -O1 -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(${SANITIZERS})
endif()

if(WIN32)
  # Python would not find the compiler's own libraries.
  add_link_options(-static)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # On Windows GCC aligns the stack to 16 bytes only, and yet moves wider vectors to it as if they were aligned.
    list(APPEND TREADLE_FLAGS -Wa,-muse-unaligned-vector-move)
  endif()
endif()

# In a folder of its own, the core's objects outlast the top folder's CMakeFiles, which every `pip install` removes.
add_subdirectory(csrc)

find_package(Threads REQUIRED)
function(use_core target)
  target_compile_options(${target} PRIVATE ${TREADLE_FLAGS})
  target_link_libraries(${target} PRIVATE ${PARTS} Threads::Threads)
endfunction()

if(TREADLE_CHECKS)
  foreach(check same_bits threads platform)
    add_executable(${check} tests/native/${check}.cpp)
    target_include_directories(${check} PRIVATE csrc)
    use_core(${check})
  endforeach()
else()
  # scikit-build-core names the last component if the wheel is for the stable ABI. Without it, STABLE_ABI is ignored.
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native STABLE_ABI NOMINSIZE csrc/bindings.cpp csrc/bpe.cpp)
  use_core(_native)
  install(TARGETS _native LIBRARY DESTINATION treadle/backends/cpu)
endif()
