// A minimal PMIx client, with which the ranks that mpirun or srun has started learn one text from
// rank 0.
#include "bind/pmix.h"

#include <signal.h>
#include <stdlib.h>

#include "base/library.h"

// The PMIx standard fixes these constants and layouts, from version 3 on.
enum { PMIX_BOOL = 1, PMIX_STRING = 3, PMIX_GLOBAL = 3 };

struct pmix_process {
  char job[256];
  uint32_t rank;
};

struct pmix_value {
  uint16_t type;
  union {
    bool flag;
    const char *string;
    char room[24];
  };
};

struct pmix_info {
  char key[512];
  uint32_t flags;
  struct pmix_value value;
};

static struct {
  int (*init)(struct pmix_process *, struct pmix_info *, size_t);
  int (*put)(uint8_t, const char *, struct pmix_value *);
  int (*commit)(void);
  int (*fence)(const struct pmix_process *, size_t, const struct pmix_info *, size_t);
  int (*get)(const struct pmix_process *, const char *, const struct pmix_info *, size_t,
             struct pmix_value **);
  int (*finalize)(const struct pmix_info *, size_t);
  const char *(*error_string)(int);
} pmix;

static const struct library_symbol symbols[] = {{"PMIx_Init", &pmix.init},
                                                {"PMIx_Put", &pmix.put},
                                                {"PMIx_Commit", &pmix.commit},
                                                {"PMIx_Fence", &pmix.fence},
                                                {"PMIx_Get", &pmix.get},
                                                {"PMIx_Finalize", &pmix.finalize},
                                                {"PMIx_Error_string", &pmix.error_string},
                                                {0}};

static struct library library = {.soname = "libpmix.so.2",
                                 .variable = "DISTRUN_PMIX_LIBRARY",
                                 .prefers_launcher_copy = true,
                                 .is_global = true, // its plugins need its symbols
                                 .symbols = symbols};

static bool is_initialized;

// PMIx starts a thread, which must not receive the script's signals. So all are blocked meanwhile.
static int init_without_signals(struct pmix_process *self) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int status = pmix.init(self, NULL, 0);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return status;
}

// Publishes `text` unless it is NULL, waits for all ranks, and fetches what rank 0 has published.
// Returns PMIx's status, which is 0 on success.
static int exchange(const char *text, struct pmix_value **found) {
  static const char key[512] = "distrun.endpoint";
  struct pmix_process process = {0};
  struct pmix_value own = {PMIX_STRING, .string = text};
  struct pmix_info collect = {"pmix.collect", 0, {PMIX_BOOL, .flag = true}};
  int status = init_without_signals(&process);
  if (status != 0) {
    return status;
  }
  is_initialized = true;
  if (text) {
    status = pmix.put(PMIX_GLOBAL, key, &own);
  }
  if (status == 0) {
    status = pmix.commit();
  }
  if (status == 0) {
    status = pmix.fence(NULL, 0, &collect, 1);
  }
  if (status == 0) {
    process.rank = 0;
    status = pmix.get(&process, key, NULL, 0, found);
  }
  return status;
}

// share_by_pmix([text]) returns the text of rank 0 on every rank, or nil and an error text.
static int share_by_pmix(lua_State *L) {
  const char *text = luaL_optstring(L, 1, NULL);
  struct error error;
  if (!library_load(&library, &error)) {
    return bind_push_nil_error(L, error.text);
  }
  struct pmix_value *found = NULL;
  int status = exchange(text, &found);
  if (found && found->type == PMIX_STRING) {
    lua_pushstring(L, found->string);
    free((void *)found->string);
  } else {
    lua_pushliteral(L, "");
  }
  free(found);
  if (status != 0) {
    error_set(&error, "%s failed: %s", library.path, pmix.error_string(status));
    return bind_push_nil_error(L, error.text);
  }
  return 1;
}

// Call this only as the process ends: MPI could not start PMIx a second time.
static int end_pmix(lua_State *L) {
  if (is_initialized) {
    pmix.finalize(NULL, 0);
  }
  is_initialized = false;
  return 0;
}

void bind_open_pmix(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"share_by_pmix", share_by_pmix}, {"end_pmix", end_pmix}, {0}};
  luaL_register(L, NULL, functions);
}
