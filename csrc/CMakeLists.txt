# The core, which needs no Python. PARTS names its object libraries, in the order in which they must be linked.

if(WIN32)
  set(OS os/windows.cpp)
elseif(APPLE)
  set(OS os/posix.cpp os/macos.cpp)
else()
  set(OS os/posix.cpp os/linux.cpp)
endif()

# These are compiled as one file, since their headers take longer than they do.
set(CORE adapter.cpp arena.cpp batch.cpp peaks.cpp plan.cpp plan_adapters.cpp plan_attention.cpp plan_experts.cpp
    plan_images.cpp plan_pooling.cpp plan_products.cpp plan_ranks.cpp plan_recurrent.cpp plan_rows.cpp rank_memory.cpp
    sampling.cpp storage.cpp team.cpp)
add_library(core OBJECT ${CORE} dispatch.cpp pool.cpp ${OS})
set_source_files_properties(${CORE} PROPERTIES UNITY_GROUP core)
set_target_properties(core PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(core PRIVATE ${TREADLE_FLAGS})
set(PARTS core)

# An ISA has all the kernels, or those in which it differs from the one that it EXTENDS. Headers are named from csrc/isa.
function(add_isa name header)
  cmake_parse_arguments(ISA "" EXTENDS FLAGS ${ARGN})
  if(ISA_EXTENDS)
    add_library(${name} OBJECT kernels/extension.cpp)
    target_compile_definitions(${name} PRIVATE TREADLE_BASE_ISA=${ISA_EXTENDS})
  else()
    add_library(${name} OBJECT kernels/unit.cpp)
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

set(PARTS ${PARTS} PARENT_SCOPE)
