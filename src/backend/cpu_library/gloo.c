// The gloo backend. Gloo has no C API, so its adapter is a module of C++, gloo_module.cc.
#include "backend/cpu_library/cpu_library.h"
#include "base/library.h"

static const struct cpu_library_adapter *adapter;
static const char *const *version;

static const struct library_symbol symbols[] = {
    {"distrun_gloo_adapter", &adapter}, {"distrun_gloo_version", &version}, {0}};

static struct library library = {.soname = "distrun_gloo.so",
                                 .variable = "DISTRUN_GLOO_LIBRARY",
                                 .is_ours = true,
                                 .symbols = symbols};

static bool gloo_probe(struct backend_status *status) {
  if (!library_load(&library, &status->reason)) {
    return false;
  }
  text_format(status->version, sizeof status->version, "%s", *version);
  status->library = library.path;
  return true;
}

static void gloo_start(struct gate *gate, struct transfer *transfer) {
  struct error error;
  cpu_library_start(library_load(&library, &error) ? adapter : NULL, &error, gate, transfer);
}

const struct backend backend_gloo = {
    .name = "gloo", .probe = gloo_probe, .start = gloo_start, CPU_LIBRARY_BACKEND};
