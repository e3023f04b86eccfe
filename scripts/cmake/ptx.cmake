# Generates ptx.c: the CUDA kernels as PTX, or an empty text where there is no nvcc.
if(CMAKE_SCRIPT_MODE_FILE)
  # nvcc declares its own version of PTX, which every older driver refuses. The kernels use nothing
  # newer than 6.0, as ptxas confirms in tests/spec/device/toolkit_spec.lua.
  file(READ ${ptx} text)
  string(REGEX REPLACE "\n\\.version [0-9.]+\n\\.target sm_[0-9]+" "\n.version 6.0\n.target sm_70" text "${text}")
  file(WRITE ${ptx} "${text}")
  file(READ ${ptx} hex HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${hex}")
  file(WRITE ${output} "const char cuda_ptx[] = {${bytes}0};\n")
  return()
endif()

find_program(DISTRUN_NVCC nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin
             DOC "The CUDA compiler; OFF builds without kernels")
set(ptx_source ${CMAKE_BINARY_DIR}/ptx.c)
if(NOT DISTRUN_NVCC)
  file(CONFIGURE OUTPUT ${ptx_source} CONTENT "const char cuda_ptx[] = \"\";\n")
  return()
endif()

# PTX for one target runs on every later GPU too.
add_custom_command(
  OUTPUT ${ptx_source} ${CMAKE_BINARY_DIR}/kernels.ptx
  COMMAND ${DISTRUN_NVCC} --ptx --fmad=false -std=c++17 -Isrc src/device/cuda/kernels.cu
          -o ${CMAKE_BINARY_DIR}/kernels.ptx
  COMMAND ${CMAKE_COMMAND} -Dptx=${CMAKE_BINARY_DIR}/kernels.ptx -Doutput=${ptx_source}
          -P ${CMAKE_CURRENT_LIST_FILE}
  DEPENDS src/device/cuda/kernels.cu src/device/cuda/kernels.h src/device/computation.h
          src/compute/element.h src/compute/dtype.h ${CMAKE_CURRENT_LIST_FILE}
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
  COMMENT "Compiling the CUDA kernels"
  VERBATIM)
