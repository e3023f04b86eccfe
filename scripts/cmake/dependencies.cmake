# Finds the system's libraries, each as an imported target.
find_package(Threads REQUIRED)

# distrun_find(TARGET PACKAGE HEADER INCLUDE_SUFFIX NAMES...). PACKAGE is Debian's, for the message.
# Linking statically saves every rank the dynamic loader's work, a third of its start-up.
function(distrun_find target package header suffix)
  set(names ${ARGN})
  if(DISTRUN_STATIC)
    list(TRANSFORM ARGN REPLACE "(.+)" "lib\\1.a")
    list(PREPEND names ${ARGN})
  endif()
  find_library(${target}_LIBRARY NAMES ${names})
  find_path(${target}_INCLUDE ${header} PATH_SUFFIXES ${suffix})
  if(NOT ${target}_LIBRARY OR NOT ${target}_INCLUDE)
    message(FATAL_ERROR "${target} was not found. Install ${package}, or use scripts/build.")
  endif()
  add_library(${target} UNKNOWN IMPORTED)
  set_target_properties(${target} PROPERTIES IMPORTED_LOCATION ${${target}_LIBRARY}
                        INTERFACE_INCLUDE_DIRECTORIES ${${target}_INCLUDE}
                        INTERFACE_LINK_LIBRARIES "m;${CMAKE_DL_LIBS}")
endfunction()

distrun_find(luajit libluajit-5.1-dev luajit.h luajit-2.1 luajit-5.1)
distrun_find(luv lua-luv-dev luv.h "lua5.1/luv;luv" lua5.1-luv luv)
distrun_find(uv libuv1-dev uv.h "" uv_a uv)
distrun_find(jansson libjansson-dev jansson.h "" jansson)
distrun_find(sodium libsodium-dev sodium.h "" sodium)
distrun_find(edit libedit-dev histedit.h "" edit)
if(edit_LIBRARY MATCHES "\\.a$") # which does not bring what it needs
  foreach(name tinfo bsd md)
    find_library(${name}_LIBRARY NAMES lib${name}.a ${name})
    if(${name}_LIBRARY)
      target_link_libraries(edit INTERFACE ${${name}_LIBRARY})
    endif()
  endforeach()
endif()

# These are loaded at first use, so the build needs only their headers.
find_path(pmix_INCLUDE pmix_server.h PATHS /usr/lib/${CMAKE_LIBRARY_ARCHITECTURE}/pmix2/include)
find_path(dw_INCLUDE elfutils/libdwfl.h)
find_path(hwloc_INCLUDE hwloc.h)
if(NOT pmix_INCLUDE OR NOT dw_INCLUDE OR NOT hwloc_INCLUDE)
  message(FATAL_ERROR "Install libpmix-dev, libhwloc-dev and libdw-dev, or use scripts/build.")
endif()
include_directories(SYSTEM ${pmix_INCLUDE} ${dw_INCLUDE} ${hwloc_INCLUDE})

find_file(argparse_MODULE argparse.lua PATHS ${CMAKE_SYSTEM_PREFIX_PATH} ${CMAKE_PREFIX_PATH}
          PATH_SUFFIXES share/lua/5.1)
if(NOT argparse_MODULE)
  message(FATAL_ERROR "argparse.lua was not found. Install lua-argparse, or use scripts/build.")
endif()
