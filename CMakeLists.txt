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
  set(OS csrc/os/windows.cpp)
  # Python would not find the compiler's own libraries.
  add_link_options(-static)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # On Windows GCC aligns the stack to 16 bytes only, and yet moves wider vectors to it as if they were aligned.
    list(APPEND TREADLE_FLAGS -Wa,-muse-unaligned-vector-move)
  endif()
elseif(APPLE)
  set(OS csrc/os/posix.cpp csrc/os/macos.cpp)
else()
  set(OS csrc/os/posix.cpp csrc/os/linux.cpp)
endif()

# These are compiled as one file, since their headers take longer than they do.
set(CORE csrc/adapter.cpp csrc/arena.cpp csrc/batch.cpp csrc/peaks.cpp csrc/plan.cpp csrc/plan_adapters.cpp
    csrc/plan_attention.cpp csrc/plan_experts.cpp csrc/plan_images.cpp csrc/plan_pooling.cpp csrc/plan_products.cpp
    csrc/plan_ranks.cpp csrc/plan_recurrent.cpp csrc/plan_rows.cpp csrc/rank_memory.cpp csrc/sampling.cpp
    csrc/storage.cpp csrc/team.cpp)
add_library(core OBJECT ${CORE} csrc/dispatch.cpp csrc/pool.cpp ${OS})
set_source_files_properties(${CORE} PROPERTIES UNITY_GROUP core)
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(core PRIVATE ${TREADLE_FLAGS})
set(PARTS core)

# An ISA has all the kernels, or those in which it differs from the one that it EXTENDS. Headers are named from csrc/isa.
function(add_isa name header)
  cmake_parse_arguments(ISA "" EXTENDS FLAGS ${ARGN})
  if(ISA_EXTENDS)
    add_library(${name} OBJECT csrc/kernels/extension.cpp)
    target_compile_definitions(${name} PRIVATE TREADLE_BASE_ISA=${ISA_EXTENDS})
  else()
    add_library(${name} OBJECT csrc/kernels/unit.cpp)
  endif()
  target_compile_definitions(${name} PRIVATE TREADLE_ISA=${name} TREADLE_ISA_HEADER="../isa/${header}")
  target_compile_options(${name} PRIVATE ${TREADLE_FLAGS} ${ISA_FLAGS})
  set(PARTS ${PARTS} ${name} PARENT_SCOPE)
endfunction()

set(EMULATED_AMX ../../tests/native/emulated_amx.h)
# Oldest ISA first: of an inline function that units share, the linker keeps the first copy.
if(TREADLE_SIMDE)
  set(SIMDE -isystem ${CMAKE_SOURCE_DIR}/tests/native/simde -O1 -Wno-psabi)
  add_isa(avx512_vnni avx512.h FLAGS ${SIMDE})
  add_isa(amx ${EMULATED_AMX} EXTENDS avx512_vnni FLAGS ${SIMDE})
  target_compile_definitions(core PRIVATE TREADLE_SIMDE)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_isa(portable portable.h)
  add_isa(avx2 avx2.h FLAGS ${AVX2})
  add_isa(avx_vnni avx2.h FLAGS ${AVX2} -mavxvnni)
  add_isa(avx512_vnni avx512.h FLAGS ${AVX512})
  add_isa(avx512_bf16 avx512.h EXTENDS avx512_vnni FLAGS ${AVX512} -mavx512bf16)
  add_isa(amx $<IF:$<BOOL:${TREADLE_SANITIZE}>,${EMULATED_AMX},amx.h> EXTENDS avx512_bf16 FLAGS ${AVX512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(portable portable.h)
  add_isa(neon_dotprod neon.h FLAGS -march=armv8.2-a+dotprod)
  add_isa(neon_i8mm neon.h FLAGS -march=armv8.2-a+dotprod+i8mm)
else()
  add_isa(portable portable.h)
endif()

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
