// What an external rank, one that another launcher has started, needs to join and leave the control
// memory of its node's supervisor.
#include <errno.h>
#include <fcntl.h>
#include <signal.h>

#include "backend/backend.h"
#include "bind/bind.h"
#include "bind/exit_status.h"
#include "bind/pmix.h"
#include "control/descriptor_client.h"
#include "control/mailbox.h"

// Pushes nil on success, and otherwise the error's text.
static int push_error_text(lua_State *L, bool succeeded, const struct error *error) {
  lua_pushstring(L, succeeded ? NULL : error->text);
  return 1;
}

// join_node(the supervisor's pid, its descriptor of the control memory, our slot, its socket)
static int join_node(lua_State *L) {
  struct error error;
  int descriptor = descriptor_client_open(luaL_checkstring(L, 4), (pid_t)luaL_checkinteger(L, 1),
                                          (int)luaL_checkinteger(L, 2), O_RDWR);
  if (descriptor < 0) {
    error_set(&error, "cannot reach the supervisor: %s", strerror(errno));
    return push_error_text(L, false, &error);
  }
  bool joined =
      control_join(descriptor, (int)luaL_checkinteger(L, 3), &error) && mailbox_start(&error);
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
  backend_leave_world();
  mailbox_stop();
  return push_error_text(L, control_become_singleton(&error), &error);
}

// dismiss_rank(pid, status) sends a SIGTERM on which an external rank exits with that status.
static int dismiss_rank(lua_State *L) {
  (void)sigqueue((pid_t)luaL_checkinteger(L, 1), SIGTERM,
                 (union sigval){.sival_int = (int)luaL_checkinteger(L, 2)});
  return 0;
}

void bind_open_external_rank(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"join_node", join_node},
      {"node_address", node_address},
      {"leave_node", leave_node},
      {"dismiss_rank", dismiss_rank},
      {0},
  };
  luaL_register(L, NULL, functions);
  bind_open_pmix(L);
}
