# Generates python_archive.c: the files of python/ and their generated definitions, as a zip archive.
if(CMAKE_SCRIPT_MODE_FILE)
  file(READ ${archive} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  file(WRITE ${output} "#include <stddef.h>\nconst unsigned char python_archive[] = {${bytes}};\n"
                       "const size_t python_archive_bytes = sizeof python_archive;\n")
  return()
endif()

add_executable(python_definitions scripts/cmake/python_definitions.c)
target_link_libraries(python_definitions PRIVATE sodium) # for its header

file(GLOB_RECURSE python_files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/python python/*.py)
list(TRANSFORM python_files PREPEND ${PROJECT_SOURCE_DIR}/python/ OUTPUT_VARIABLE python_paths)
set(python_folder ${CMAKE_BINARY_DIR}/python)
set(python_source ${CMAKE_BINARY_DIR}/python_archive.c)
add_custom_command(
  OUTPUT ${python_source}
  COMMAND ${CMAKE_COMMAND} -E rm -rf ${python_folder}
  COMMAND ${CMAKE_COMMAND} -E copy_directory ${PROJECT_SOURCE_DIR}/python ${python_folder}
  COMMAND python_definitions ${python_folder}/distrun_observer/definitions.py
  COMMAND ${CMAKE_COMMAND} -E chdir ${python_folder} ${CMAKE_COMMAND} -E tar cf ../python.zip
          --format=zip --mtime=2000-01-01 ${python_files} distrun_observer/definitions.py
  COMMAND ${CMAKE_COMMAND} -Darchive=${CMAKE_BINARY_DIR}/python.zip -Doutput=${python_source}
          -P ${CMAKE_CURRENT_LIST_FILE}
  DEPENDS python_definitions ${python_paths}
  COMMENT "Embedding the Python module"
  VERBATIM)
