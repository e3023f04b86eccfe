# The C unit tests. Each FOLDER/NAME_test.c becomes the program FOLDER/NAME_test in this build folder.
# tests/spec/unit_spec.lua runs those programs, so that they count with the other tests.
find_library(cmocka_LIBRARY cmocka REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.c)
foreach(source ${sources})
  get_filename_component(folder ${source} DIRECTORY)
  get_filename_component(name ${source} NAME_WE)
  string(MAKE_C_IDENTIFIER ${folder}/${name} target) # two folders may each have a test of one name
  add_executable(${target} ${source})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name}
                                             RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE distrun_core distrun_kernels ${cmocka_LIBRARY})
endforeach()
