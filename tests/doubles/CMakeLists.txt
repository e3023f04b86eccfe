# The doubles of the vendors' libraries, under those libraries' own names. Never installed.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

# clang-tidy 14 loses track of va_start in a file that it is given twice.
add_library(double_common OBJECT ${PROJECT_SOURCE_DIR}/src/base/common.c)
set_target_properties(double_common PROPERTIES POSITION_INDEPENDENT_CODE ON EXPORT_COMPILE_COMMANDS OFF)

add_library(double SHARED double.c fabric.c runtime.c $<TARGET_OBJECTS:double_common>)
target_link_libraries(double PUBLIC Threads::Threads m)

function(add_double name source)
  add_library(${name}_double SHARED ${source})
  set_target_properties(${name}_double PROPERTIES OUTPUT_NAME ${name} ${ARGN})
  target_link_libraries(${name}_double PRIVATE double)
endfunction()

add_double(cuda cuda.c SOVERSION 1)
target_compile_options(cuda_double PRIVATE -fno-strict-aliasing) # for the lanes of the kernels' vectors
add_double(nccl nccl.c SOVERSION 2)
add_double(cublas cublas.c SOVERSION 12)
add_double(nvidia-ml nvml.c SOVERSION 1)
add_double(amdhip64 hip.c SOVERSION 6)
add_double(rccl nccl.c SOVERSION 1 COMPILE_DEFINITIONS DOUBLE_RCCL EXPORT_COMPILE_COMMANDS OFF)
add_double(ascendcl acl.c)
add_double(hccl hccl.c)
add_double(ze_loader ze.c SOVERSION 1)
