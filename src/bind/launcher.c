// What a rank of another launcher needs: its supervisor's memory, PMIx, and MPI's start and end.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>

#include "backend/cpu_library/ccl.h"
#include "backend/cpu_library/mpi.h"
#include "backend/shm/window.h"
#include "base/library.h"
#include "base/process.h"
#include "bind/bind.h"
#include "bind/stack_dump.h"
#include "control/control.h"

// These give nothing, or the problem.
static int push_error_text(lua_State *L, bool succeeded, const struct error *error) {
  lua_pushstring(L, succeeded ? NULL : error->text);
  return 1;
}

// join_node(supervisor's pid, its descriptor, local rank)
static int join_node(lua_State *L) {
  struct error error;
  int descriptor =
      process_open_descriptor((pid_t)luaL_checkinteger(L, 1), (int)luaL_checkinteger(L, 2), O_RDWR);
  bool joined = descriptor >= 0 ? control_join(descriptor, (int)luaL_checkinteger(L, 3), &error)
                                : error_set(&error, "cannot reach the supervisor through /proc: %s",
                                            strerror(errno));
  if (joined) {
    exit_status_record();
  }
  return push_error_text(L, joined, &error);
}

static int node_address(lua_State *L) {
  lua_pushstring(L, control.shared ? control.shared->address : "");
  return 1;
}

static int leave_node(lua_State *L) {
  struct error error;
  window_close_all();
  return push_error_text(L, control_leave(&error), &error);
}

// dismiss_rank(pid, status) sends a SIGTERM on which an adopted rank exits with that status.
static int dismiss_rank(lua_State *L) {
  (void)sigqueue((pid_t)luaL_checkinteger(L, 1), SIGTERM,
                 (union sigval){.sival_int = (int)luaL_checkinteger(L, 2)});
  return 0;
}

static int begin_mpi(lua_State *L) {
  struct error error;
  return push_error_text(
      L, mpi_begin((int)luaL_checkinteger(L, 1), (int)luaL_checkinteger(L, 2), &error), &error);
}

static int begin_ccl(lua_State *L) {
  struct error error;
  return push_error_text(L, ccl_begin(&error), &error);
}

static int end_mpi(lua_State *L) {
  lua_pushboolean(L, mpi_end());
  return 1;
}

// PMIx's standard fixes these, from version 3 on.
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
  const char *(*explain)(int);
} pmix;
static bool pmix_has_begun;

// Not before the process ends, since MPI could not start PMIx a second time.
static int end_pmix(lua_State *L) {
  if (pmix_has_begun) {
    pmix.finalize(NULL, 0);
  }
  pmix_has_begun = false;
  return 0;
}

// share_by_pmix([text]) gives every rank the text of rank 0, or nil and the problem.
static int share_by_pmix(lua_State *L) {
  static const struct library_symbol symbols[] = {{"PMIx_Init", &pmix.init},
                                                  {"PMIx_Put", &pmix.put},
                                                  {"PMIx_Commit", &pmix.commit},
                                                  {"PMIx_Fence", &pmix.fence},
                                                  {"PMIx_Get", &pmix.get},
                                                  {"PMIx_Finalize", &pmix.finalize},
                                                  {"PMIx_Error_string", &pmix.explain},
                                                  {0}};
  static struct library library = {.soname = "libpmix.so.2",
                                   .variable = "DISTRUN_PMIX_LIBRARY",
                                   .is_launchers = true,
                                   .is_global = true, // for its plugins
                                   .symbols = symbols};
  static const char key[512] = "distrun.invitation";
  struct pmix_value own = {PMIX_STRING, .string = luaL_optstring(L, 1, NULL)};
  struct pmix_value *found = NULL;
  struct pmix_process first = {0};
  struct error error;
  if (!library_load(&library, &error)) {
    return bind_push_nil_and(L, error.text);
  }
  sigset_t all;
  sigset_t before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); // its thread must not take the script's signals
  int status = pmix.init(&first, NULL, 0);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (status == 0) {
    pmix_has_begun = true;
    first.rank = 0;
    status = own.string ? pmix.put(PMIX_GLOBAL, key, &own) : 0;
    status = status ? status : pmix.commit();
    status = status
                 ? status
                 : pmix.fence(NULL, 0,
                              &(struct pmix_info){"pmix.collect", 0, {PMIX_BOOL, .flag = true}}, 1);
    status = status ? status : pmix.get(&first, key, NULL, 0, &found);
    if (found && found->type == PMIX_STRING) {
      lua_pushstring(L, found->string);
      free((void *)found->string);
    } else {
      lua_pushliteral(L, "");
    }
    free(found);
  }
  error_set(&error, "%s failed: %s", library.path, pmix.explain(status));
  return status ? bind_push_nil_and(L, error.text) : 1;
}

void bind_open_launcher(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"join_node", join_node},         {"node_address", node_address},
      {"leave_node", leave_node},       {"begin_mpi", begin_mpi},
      {"begin_ccl", begin_ccl},         {"end_mpi", end_mpi},
      {"share_by_pmix", share_by_pmix}, {"end_pmix", end_pmix},
      {"dismiss_rank", dismiss_rank},   {0},
  };
  luaL_register(L, NULL, functions);
}
