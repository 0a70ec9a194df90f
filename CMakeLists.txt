cmake_minimum_required(VERSION 3.18)
project(treadle LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Exactness depends on the compiler neither fusing nor reordering float arithmetic.
set(TREADLE_FLAGS -Wall -Wextra -ffp-contract=off -fno-math-errno)

nanobind_add_module(_native NOMINSIZE
  csrc/batch.cpp csrc/bindings.cpp csrc/dispatch.cpp csrc/plan.cpp csrc/pool.cpp csrc/sampling.cpp csrc/storage.cpp)
target_compile_options(_native PRIVATE ${TREADLE_FLAGS})
target_link_libraries(_native PRIVATE Threads::Threads)

function(add_isa name header)
  add_library(${name} OBJECT csrc/kernels/unit.cpp)
  target_compile_definitions(${name} PRIVATE TREADLE_ISA=${name} TREADLE_ISA_HEADER="../isa/${header}")
  target_compile_options(${name} PRIVATE ${TREADLE_FLAGS} ${ARGN})
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Oldest ISA first: of an inline function that units share, the linker keeps the first copy.
add_isa(portable portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_isa(avx2 avx2.h ${AVX2})
  add_isa(avx_vnni avx2.h ${AVX2} -mavxvnni)
  add_isa(avx512_vnni avx512.h ${AVX512})
  add_isa(avx512_bf16 avx512.h ${AVX512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon_dotprod neon.h -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION treadle/backends/cpu)
