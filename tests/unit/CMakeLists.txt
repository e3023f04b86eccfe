# The C unit tests. tests/spec/unit_spec.lua runs them, so that they count with the rest.
find_library(cmocka_LIBRARY cmocka REQUIRED)

foreach(name frame heap resources)
  add_executable(${name}_test ${name}_test.c)
  target_link_libraries(${name}_test PRIVATE distrun_core distrun_kernels ${cmocka_LIBRARY})
endforeach()

add_executable(kernels_test kernels_test.c)
target_link_libraries(kernels_test PRIVATE distrun_kernels m)
