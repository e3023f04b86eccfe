// Where libpmix is looked for.
#include "base/pmix_library.h"

struct pmix_functions pmix;

static const struct library_symbol symbols[] = {
#define X(name) {"PMIx_" #name, (void *)&pmix.name},
    PMIX_FUNCTIONS(X)
#undef X
        {0}};

// An Open MPI from a module, a wheel or conda often brings its own.
static const char *const directories[] = {LIBRARY_ENVIRONMENTS, "PATH/..", NULL};
static const char *const folders[] = {"lib", "lib64", NULL};

struct library pmix_library = {.soname = "libpmix.so.2",
                               .variable = "DISTRUN_PMIX_LIBRARY",
                               .prefers_launcher_copy = true,
                               .is_global = true, // its plugins need its symbols
                               .directories = directories,
                               .folders = folders,
                               .symbols = symbols};
