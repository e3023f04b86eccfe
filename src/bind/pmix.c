// A minimal PMIx client, with which the ranks that mpirun or srun has started learn one text from
// rank 0.
#include "bind/pmix.h"

#include <signal.h>
#include <stdlib.h>

#include "base/pmix_library.h"

static bool is_initialized;

// PMIx starts a thread, which must not receive the script's signals. So all are blocked meanwhile.
static int init_without_signals(pmix_proc_t *self) {
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  int status = pmix.Init(self, NULL, 0);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return status;
}

// Publishes `text` unless it is NULL, waits for all ranks, and fetches what rank 0 has published.
// Returns PMIx's status, which is 0 on success.
static int exchange(const char *text, pmix_value_t **found) {
  static const char key[512] = "distrun.endpoint";
  pmix_proc_t process = {0};
  pmix_value_t own = {PMIX_STRING, .data.string = (char *)text};
  pmix_info_t collect = {PMIX_COLLECT_DATA, 0, {PMIX_BOOL, .data.flag = true}};
  int status = init_without_signals(&process);
  if (status != 0) {
    return status;
  }
  is_initialized = true;
  if (text) {
    status = pmix.Put(PMIX_GLOBAL, key, &own);
  }
  if (status == 0) {
    status = pmix.Commit();
  }
  if (status == 0) {
    status = pmix.Fence(NULL, 0, &collect, 1);
  }
  if (status == 0) {
    process.rank = 0;
    status = pmix.Get(&process, key, NULL, 0, found);
  }
  return status;
}

// share_by_pmix([text]) returns the text of rank 0 on every rank, or nil and an error text.
static int share_by_pmix(lua_State *L) {
  const char *text = luaL_optstring(L, 1, NULL);
  struct error error;
  if (!library_load(&pmix_library, &error)) {
    return bind_push_nil_error(L, error.text);
  }
  pmix_value_t *found = NULL;
  int status = exchange(text, &found);
  if (found && found->type == PMIX_STRING) {
    lua_pushstring(L, found->data.string);
    free(found->data.string);
  } else {
    lua_pushliteral(L, "");
  }
  free(found);
  if (status != 0) {
    error_set(&error, "%s failed: %s", pmix_library.path, pmix.Error_string(status));
    return bind_push_nil_error(L, error.text);
  }
  return 1;
}

// Call this only as the process ends: MPI could not start PMIx a second time.
static int end_pmix(lua_State *L) {
  if (is_initialized) {
    pmix.Finalize(NULL, 0);
  }
  is_initialized = false;
  return 0;
}

void bind_open_pmix(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"share_by_pmix", share_by_pmix}, {"end_pmix", end_pmix}, {0}};
  luaL_register(L, NULL, functions);
}
