# Builds the gloo backend's module. Without Gloo or a C++ compiler, everything else still builds.
include(CheckLanguage)
check_language(CXX)
find_library(gloo_LIBRARY gloo)
find_path(gloo_INCLUDE gloo/context.h)
if(NOT CMAKE_CXX_COMPILER OR NOT gloo_LIBRARY OR NOT gloo_INCLUDE)
  message(WARNING "Without libgloo-dev and g++, CPU tensors cannot move between nodes except by MPI.")
  return()
endif()

enable_language(CXX)
add_library(distrun_gloo MODULE src/backend/cpu_library/gloo_module.cc)
target_compile_features(distrun_gloo PRIVATE cxx_std_17)
target_include_directories(distrun_gloo SYSTEM PRIVATE ${gloo_INCLUDE})
target_link_libraries(distrun_gloo PRIVATE ${gloo_LIBRARY} Threads::Threads)
set_target_properties(distrun_gloo PROPERTIES PREFIX "" INSTALL_RPATH "$ORIGIN"
                      INTERPROCEDURAL_OPTIMIZATION OFF)
install(TARGETS distrun_gloo DESTINATION lib/distrun)
