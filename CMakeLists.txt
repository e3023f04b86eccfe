cmake_minimum_required(VERSION 3.18)
project(distrun VERSION 0.2.0 LANGUAGES C)

option(DISTRUN_STATIC "Link LuaJIT, luv, libuv, Jansson, libedit and libsodium statically where they are installed so" ON)
option(DISTRUN_TESTS "Build the C unit tests, which need cmocka" OFF)
option(DISTRUN_PEERS "Build the MPI program that scripts/compare measures" OFF)
option(DISTRUN_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(DISTRUN_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

include(GNUInstallDirs)
include(scripts/cmake/dependencies.cmake)

add_compile_definitions(_GNU_SOURCE DISTRUN_VERSION="${PROJECT_VERSION}")
# A fused multiply-add would round differently from one kernel set to the next. TAILQ_LAST and
# TAILQ_PREV of <sys/queue.h> read one struct as another, which GCC miscompiles under strict aliasing.
add_compile_options(-Wall -Wextra -Wshadow $<$<COMPILE_LANGUAGE:C>:-Wstrict-prototypes>
                    -Wno-unused-parameter -Wno-missing-field-initializers -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
include_directories(src)
if(DISTRUN_WERROR)
  add_compile_options(-Werror)
endif()
if(DISTRUN_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g)
  add_link_options(-fsanitize=address,undefined)
elseif(CMAKE_BUILD_TYPE STREQUAL "Release")
  # A small collective crosses several files, and its whole cost is in the calls between them.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
  if(CMAKE_C_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    # GCC clears a small struct with `rep stos`, which takes tens of nanoseconds to start.
    add_compile_options(-mstringop-strategy=libcall)
  endif()
endif()

set(kernels src/compute/kernels/kernels.c src/compute/kernels/portable.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND kernels src/compute/kernels/avx2.c src/compute/kernels/avx512.c)
  set_source_files_properties(src/compute/kernels/avx2.c PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
  set_source_files_properties(src/compute/kernels/avx512.c PROPERTIES COMPILE_OPTIONS
                              "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND kernels src/compute/kernels/neon.c)
endif()
add_library(distrun_kernels OBJECT ${kernels})
# Each set has its own instructions, which must not be inlined into code that runs everywhere.
set_target_properties(distrun_kernels PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF)

file(GLOB core CONFIGURE_DEPENDS src/base/*.c src/compute/*.c src/device/*.c src/device/*/*.c
     src/control/*.c src/backend/*.c src/backend/*/*.c src/core/*.c)
include(scripts/cmake/ptx.cmake)
add_library(distrun_core OBJECT ${core} ${ptx_source})
target_link_libraries(distrun_core PUBLIC sodium Threads::Threads m ${CMAKE_DL_LIBS})

include(scripts/cmake/embed.cmake)
include(scripts/cmake/python.cmake)
file(GLOB host CONFIGURE_DEPENDS src/host/*.c src/bind/*.c src/supervisor/*.c)
add_executable(distrun ${host} ${CMAKE_BINARY_DIR}/modules.c ${python_source})
target_link_libraries(distrun PRIVATE distrun_core distrun_kernels luv luajit uv jansson edit)
# C modules that scripts load take the Lua API from us.
target_link_options(distrun PRIVATE "LINKER:--dynamic-list=${PROJECT_SOURCE_DIR}/scripts/cmake/exports.list")

if(DISTRUN_STATIC AND NOT DISTRUN_SANITIZE)
  target_link_options(distrun PRIVATE -static-libgcc) # so that it needs only glibc
endif()

include(scripts/cmake/gloo.cmake)

# The plain NCCL loop that scripts/gpu-check times. Only the archive has it.
add_executable(nccl_all_reduce bench/nccl_all_reduce.c)
target_link_libraries(nccl_all_reduce PRIVATE ${CMAKE_DL_LIBS})

add_custom_command(
  OUTPUT distrun.1
  COMMAND distrun --launcher=none ${PROJECT_SOURCE_DIR}/scripts/cmake/man.lua distrun.1
  DEPENDS distrun scripts/cmake/man.lua
  VERBATIM)
add_custom_target(man ALL DEPENDS distrun.1)

# distrun takes another tool's place when a link of that name comes first in the PATH.
file(RELATIVE_PATH binary_from_compat ${CMAKE_INSTALL_FULL_DATADIR}/distrun/compat
     ${CMAKE_INSTALL_FULL_BINDIR}/distrun)
file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/compat ${CMAKE_BINARY_DIR}/installed_compat)
set(nccl_tests all_gather all_reduce alltoall alltoallv broadcast gather hypercube reduce reduce_scatter
               scatter sendrecv)
list(TRANSFORM nccl_tests APPEND _perf)
foreach(name torchrun mpirun mpiexec osu_latency osu_bw ${nccl_tests})
  file(CREATE_LINK ../distrun ${CMAKE_BINARY_DIR}/compat/${name} SYMBOLIC)
  file(CREATE_LINK ${binary_from_compat} ${CMAKE_BINARY_DIR}/installed_compat/${name} SYMBOLIC)
endforeach()

install(TARGETS distrun)
install(FILES ${CMAKE_BINARY_DIR}/distrun.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES scripts/completion.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
        RENAME distrun)
install(DIRECTORY ${CMAKE_BINARY_DIR}/installed_compat/ DESTINATION ${CMAKE_INSTALL_DATADIR}/distrun/compat)
# For editors. The binary has its own copy of the modules.
install(DIRECTORY lua/ DESTINATION ${CMAKE_INSTALL_DATADIR}/distrun/types)
install(DIRECTORY docs examples DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(FILES README.md CONTRIBUTING.md DESTINATION ${CMAKE_INSTALL_DOCDIR})

if(DISTRUN_TESTS)
  add_subdirectory(tests/unit)
  add_subdirectory(tests/doubles)
endif()

if(DISTRUN_TESTS OR DISTRUN_PEERS)
  add_executable(simulated_nodes bench/simulated_nodes.c)
  target_link_libraries(simulated_nodes PRIVATE distrun_core distrun_kernels)
endif()

if(DISTRUN_PEERS)
  find_package(MPI REQUIRED COMPONENTS C)
  add_executable(mpi_collectives bench/mpi_collectives.c)
  target_link_libraries(mpi_collectives PRIVATE MPI::MPI_C)
  add_executable(mpi_programs bench/mpi_programs.c)
  target_link_libraries(mpi_programs PRIVATE MPI::MPI_C m)
  target_compile_options(mpi_programs PRIVATE -O2)
  add_executable(gloo_all_reduce bench/gloo_all_reduce.cc)
  target_compile_features(gloo_all_reduce PRIVATE cxx_std_17)
  target_link_libraries(gloo_all_reduce PRIVATE ${gloo_LIBRARY} Threads::Threads)
endif()
