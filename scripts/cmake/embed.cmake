# Generates modules.c: our Lua modules, argparse and the manual, as bytecode.
add_executable(embed scripts/cmake/embed.c)
target_link_libraries(embed PRIVATE luajit)

file(GLOB_RECURSE lua_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/lua/distrun/*.lua)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/docs/reference/*.md)
set(manual ${CMAKE_BINARY_DIR}/manual.lua)
add_custom_command(
  OUTPUT ${manual}
  COMMAND ${CMAKE_COMMAND} -Ddocs=${PROJECT_SOURCE_DIR}/docs/reference -Doutput=${manual}
          -P ${CMAKE_CURRENT_LIST_DIR}/manual.cmake
  DEPENDS ${pages}
  VERBATIM)

set(names_and_files argparse ${argparse_MODULE} distrun.manual ${manual})
foreach(file IN LISTS lua_files)
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/lua ${file})
  string(REGEX REPLACE "(/init)?\\.lua$" "" name ${name})
  string(REPLACE "/" "." name ${name})
  list(APPEND names_and_files ${name} ${file})
endforeach()

add_custom_command(
  OUTPUT ${CMAKE_BINARY_DIR}/modules.c
  COMMAND embed ${CMAKE_BINARY_DIR}/modules.c ${names_and_files}
  DEPENDS embed ${manual} ${lua_files} ${argparse_MODULE}
  COMMENT "Compiling the Lua modules"
  VERBATIM)
