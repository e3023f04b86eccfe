// The file is a memfd of the supervisor, so nothing is left to remove.
#include "supervisor/topology_file.h"

#include <hwloc.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/library.h"

#define HWLOC_FUNCTIONS(X) X(init) X(set_io_types_filter) X(load) X(export_xml) X(destroy)

static struct {
#define X(name) __typeof__(hwloc_topology_##name) *name; // NOLINT(bugprone-macro-parentheses)
  HWLOC_FUNCTIONS(X)
#undef X
} hwloc;

static const struct library_symbol symbols[] = {
#define X(name) {"hwloc_topology_" #name, (void *)&hwloc.name},
    HWLOC_FUNCTIONS(X)
#undef X
        {0}};
static struct library library = {.soname = "libhwloc.so.15", .variable = "", .symbols = symbols};

void topology_file_skip_plugins(void) { setenv("HWLOC_PLUGINS_PATH", "/dev/null", 0); }

static bool export_to(const char *path) {
  struct error error;
  hwloc_topology_t topology;
  topology_file_skip_plugins();
  if (!library_load(&library, &error) || hwloc.init(&topology) != 0) {
    return false;
  }
  bool is_done = hwloc.set_io_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_ALL) == 0 &&
                 hwloc.load(topology) == 0 && hwloc.export_xml(topology, path, 0) == 0;
  hwloc.destroy(topology);
  return is_done;
}

const char *topology_file_path(void) {
  static char path[64];
  static bool exists;
  if (!*path) {
    int file = memfd_create("distrun-topology", MFD_CLOEXEC);
    text_format(path, sizeof path, "/proc/%d/fd/%d", getpid(), file);
    exists = file >= 0 && export_to(path);
  }
  return exists ? path : NULL;
}
