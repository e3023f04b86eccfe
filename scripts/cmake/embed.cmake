# Generates modules.c: our Lua modules and argparse, as bytecode.
add_executable(embed scripts/cmake/embed.c)
target_link_libraries(embed PRIVATE luajit)

file(GLOB_RECURSE lua_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/lua/distrun/*.lua)
set(names_and_files argparse ${argparse_MODULE})
foreach(file IN LISTS lua_files)
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/lua ${file})
  string(REGEX REPLACE "(/init)?\\.lua$" "" name ${name})
  string(REPLACE "/" "." name ${name})
  list(APPEND names_and_files ${name} ${file})
endforeach()

add_custom_command(
  OUTPUT ${CMAKE_BINARY_DIR}/modules.c
  COMMAND embed ${CMAKE_BINARY_DIR}/modules.c ${names_and_files}
  DEPENDS embed ${lua_files} ${argparse_MODULE}
  COMMENT "Compiling the Lua modules"
  VERBATIM)
