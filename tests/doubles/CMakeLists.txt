# The doubles of the vendors' libraries, under those libraries' own names. Never installed.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

# clang-tidy 14 loses track of va_start in a file that it is given twice.
add_library(double_common OBJECT ${PROJECT_SOURCE_DIR}/src/base/common.c)
set_target_properties(double_common PROPERTIES POSITION_INDEPENDENT_CODE ON EXPORT_COMPILE_COMMANDS OFF)

add_library(double SHARED double.c fabric.c $<TARGET_OBJECTS:double_common>)
target_link_libraries(double PUBLIC Threads::Threads m)

add_library(cuda_double SHARED cuda.c)
set_target_properties(cuda_double PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
target_link_libraries(cuda_double PRIVATE double)

add_library(nccl_double SHARED nccl.c)
set_target_properties(nccl_double PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
target_link_libraries(nccl_double PRIVATE double)
