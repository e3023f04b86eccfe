// Child processes and signals for Lua. luv's versions would need the script's event loop, and
// cannot set a parent-death signal; see base/process.c.
#include "base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/local_socket.h"
#include "base/starter.h"
#include "bind/interrupt.h"
#include "bind/link.h"
#include "bind/stack_dump.h"
#include "supervisor/supervisor.h"

#define RUN_OUTPUT_LIMIT GIB

static int push_error(lua_State *L) {
  int error_number = errno;
  lua_pushnil(L);
  lua_pushstring(L, strerror(error_number));
  lua_pushinteger(L, error_number);
  return 3;
}

static void close_if_open(int descriptor) {
  if (descriptor >= 0) {
    close(descriptor);
  }
}

// Turns a list of strings into an array that ends with NULL. The array is a userdata on the stack.
static char **push_array(lua_State *L, int index) {
  luaL_checktype(L, index, LUA_TTABLE);
  size_t count = lua_objlen(L, index);
  char **array = lua_newuserdata(L, (count + 1) * sizeof *array);
  for (size_t i = 0; i <= count; i++) {
    lua_rawgeti(L, index, (int)i + 1);
    array[i] = lua_type(L, -1) == LUA_TSTRING ? (char *)lua_tostring(L, -1) : NULL;
    lua_pop(L, 1);
  }
  return array;
}

// Turns a list of links into an array of their descriptors, which starts at index 1 and ends with
// 0. The array is a userdata on the stack.
static int *push_descriptors(lua_State *L, int index) {
  size_t count = lua_objlen(L, index);
  int *descriptors =
      memset(lua_newuserdata(L, (count + 2) * sizeof(int)), 0, (count + 2) * sizeof(int));
  for (size_t i = 1; i <= count; i++, lua_pop(L, 1)) {
    lua_rawgeti(L, index, (int)i);
    descriptors[i] = bind_link_descriptor(L, -1);
  }
  return descriptors;
}

// Gives a link on our end of the pair, and the child's id.
static int start_linked(lua_State *L, const int pair[2], const struct process_options *options) {
  pid_t pid = process_start(options);
  int results = pid < 0 ? push_error(L) : 2;
  close(pair[1]);
  if (pid < 0) {
    close(pair[0]);
  } else {
    bind_push_link(L, pair[0]);
    lua_pushinteger(L, pid);
  }
  return results;
}

// Starts this binary in the part that the variable selects. The arguments are `without_input`, and
// links that the process inherits. The variable holds its end of a new link, and the first of
// those.
static int start_part(lua_State *L, const char *variable, char *title, int death_signal) {
  int *kept = push_descriptors(L, 2);
  int pair[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0) {
    return push_error(L);
  }
  char marker[80];
  kept[0] = pair[1];
  text_format(marker, sizeof marker, "%s=%d,%d", variable, pair[1], kept[1]);
  return start_linked(
      L, pair,
      &(struct process_options){.program = PROCESS_SELF,
                                .arguments = (char *[]){"distrun", title, NULL},
                                .changes = {(char *[]){marker, NULL}},
                                .standard = {lua_toboolean(L, 1) ? PROCESS_NO_INPUT : STDIN_FILENO,
                                             STDOUT_FILENO, STDERR_FILENO},
                                .kept = kept,
                                .group = PROCESS_NEW_SESSION,
                                .death_signal = death_signal});
}

// start_supervisor(without_input, peer links) gives a link to a new supervisor, and its id.
static int start_supervisor(lua_State *L) {
  return start_part(L, SUPERVISOR_VARIABLE, "(supervisor)", SIGHUP);
}

// start_starter(without_input, {listener}) does the same for a starter. That gets no signal when we
// die, since it must first end its descendants.
static int start_starter(lua_State *L) { return start_part(L, STARTER_VARIABLE, "(starter)", 0); }

// Gives a link to the standard input of a new process, and its id. The process has a session of its
// own, and so no terminal on which it could ask for a password.
static int start_with_input(lua_State *L, struct process_options options) {
  int pair[2];
  options.arguments = push_array(L, 1);
  options.program = options.program ? options.program : options.arguments[0];
  options.death_signal = (int)luaL_checkinteger(L, 2);
  options.group = PROCESS_NEW_SESSION;
  process_raise_descriptor_limit();
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0) {
    return push_error(L);
  }
  options.standard[0] = pair[1];
  options.standard[2] = STDERR_FILENO;
  return start_linked(L, pair, &options);
}

// start_program(arguments, death signal) sends the program's output to our standard error.
static int start_program(lua_State *L) {
  return start_with_input(L, (struct process_options){.standard[1] = STDERR_FILENO});
}

// start_self(arguments, death signal, links) starts this binary, which inherits the links.
static int start_self(lua_State *L) {
  const int *kept = push_descriptors(L, 3) + 1;
  return start_with_input(L, (struct process_options){.program = PROCESS_SELF,
                                                      .standard[1] = STDOUT_FILENO,
                                                      .kept = kept});
}

// serve_as_starter(link, [id of a child to spare]); see base/starter.h.
static int serve_as_starter(lua_State *L) {
  int connection = bind_link_descriptor(L, 1);
  if (local_socket_is_same_user(connection)) {
    starter_serve(connection, (pid_t)luaL_optinteger(L, 2, 0));
  }
  return 0;
}

static int reap(pid_t pid) {
  int status = 0;
  while (waitpid(pid, &status, 0) < 0 && errno == EINTR) {
  }
  return process_exit_code(status);
}

static bool has_exited(pid_t pid) {
  siginfo_t child = {0};
  return waitid(P_PID, (id_t)pid, &child, WEXITED | WNOHANG | WNOWAIT) < 0 || child.si_pid != 0;
}

// wait_for_child(pid, [does_not_wait]) gives its exit code, or nothing if it still runs.
static int wait_for_child(lua_State *L) {
  pid_t pid = (pid_t)luaL_checkinteger(L, 1);
  if (lua_toboolean(L, 2) && !has_exited(pid)) {
    return 0;
  }
  lua_pushinteger(L, reap(pid));
  return 1;
}

static void read_ready(struct pollfd *pipe, struct buffer *output) {
  ssize_t bytes = pipe->revents ? read(pipe->fd, buffer_reserve(output, 64 * KIB), 64 * KIB) : -1;
  output->length += bytes > 0 && output->length < RUN_OUTPUT_LIMIT ? (size_t)bytes : 0;
  if (bytes == 0) {
    close(pipe->fd);
    pipe->fd = -1;
  }
}

enum ending { ENDED, TIMED_OUT, RAISED };

// Collects output until the child has ended. A process that it left behind may hold the pipes
// open, so their end is not waited for.
static enum ending collect(lua_State *L, pid_t pid, struct pollfd pipes[2],
                           struct buffer outputs[2], uint64_t deadline) {
  for (uint64_t pause = 100 * CLOCK_MICROSECOND;;) {
    bool exited = has_exited(pid);
    uint64_t now = clock_now();
    int ready = interrupt_poll(pipes, 2, exited ? now : size_min(deadline, now + pause));
    if (ready < 0 && !interrupt_handle(L)) {
      return RAISED;
    }
    if (lua_isfunction(L, 4)) {
      lua_pushvalue(L, 4);
      if (lua_pcall(L, 0, 0, 0) != 0) {
        return RAISED;
      }
    }
    for (int i = 0; ready > 0 && i < 2; i++) {
      read_ready(&pipes[i], &outputs[i]);
    }
    if ((exited && ready == 0) || now >= deadline) {
      return exited ? ENDED : TIMED_OUT;
    }
    pause = ready > 0 ? 100 * CLOCK_MICROSECOND : size_min(2 * pause, 50 * CLOCK_MILLISECOND);
  }
}

// run(arguments, variables, [timeout], [a function to call meanwhile]) gives the exit code, the
// output and the error output.
static int run(lua_State *L) {
  lua_settop(L, 4);
  uint64_t deadline = clock_add(clock_now(), clock_from_seconds(luaL_optnumber(L, 3, INFINITY)));
  char **arguments = push_array(L, 1);
  char **variables = push_array(L, 2);
  int output[2] = {-1, -1};
  int errors[2] = {-1, -1};
  pid_t pid = -1;
  // A group of its own lets a timeout end its children too, but hides it from Ctrl-C.
  bool own_group = deadline != CLOCK_NEVER;
  if (pipe2(output, O_CLOEXEC) == 0 && pipe2(errors, O_CLOEXEC) == 0) {
    pid = process_start(
        &(struct process_options){.program = arguments[0],
                                  .arguments = arguments,
                                  .changes = {variables},
                                  .standard = {PROCESS_NO_INPUT, output[1], errors[1]},
                                  .group = own_group ? PROCESS_NEW_GROUP : PROCESS_SAME_GROUP,
                                  .death_signal = SIGKILL});
  }
  int results = pid < 0 ? push_error(L) : 3;
  close_if_open(output[1]);
  close_if_open(errors[1]);
  struct pollfd pipes[2] = {{output[0], POLLIN, 0}, {errors[0], POLLIN, 0}};
  struct buffer texts[2] = {0};
  enum ending ending = pid < 0 ? ENDED : collect(L, pid, pipes, texts, deadline);
  if (ending != ENDED) {
    kill(own_group ? -pid : pid, SIGKILL);
  }
  int code = pid < 0 ? 0 : reap(pid);
  bool gives_output = pid >= 0 && ending != RAISED;
  if (gives_output) {
    lua_pushinteger(L, ending == TIMED_OUT ? 124 : code);
  }
  for (int i = 0; i < 2; i++) {
    close_if_open(pipes[i].fd);
    if (gives_output) {
      lua_pushlstring(L, texts[i].data ? texts[i].data : "", texts[i].length);
    }
    buffer_free(&texts[i]);
  }
  return ending == RAISED ? lua_error(L) : results;
}

static int check_signal(lua_State *L) {
  lua_Integer number = luaL_checkinteger(L, 1);
  luaL_argcheck(L, number > 0 && number < NSIG, 1, "no such signal");
  return (int)number;
}

static int set_signal(lua_State *L) {
  static const char *const actions[] = {"default", "ignore", "exit", "waits", "always", NULL};
  interrupt_set(check_signal(L), (enum interrupt_action)luaL_checkoption(L, 2, NULL, actions));
  return 0;
}

static int take_signal(lua_State *L) {
  int number = interrupt_take();
  lua_pushinteger(L, number);
  return number != 0;
}

static int raise_signal(lua_State *L) {
  (void)raise(check_signal(L));
  return 0;
}

static int start_stack_dump(lua_State *L) {
  stack_dump_start();
  return 0;
}

static int write_final_snapshot(lua_State *L) {
  stack_dump_at_exit(L);
  return 0;
}

static const char *signal_name(int number) {
#define NAMED(NAME) [SIG##NAME] = #NAME
  static const char *const names[] = {
      NAMED(HUP),  NAMED(INT),  NAMED(QUIT),  NAMED(ILL),  NAMED(TRAP), NAMED(ABRT),
      NAMED(BUS),  NAMED(FPE),  NAMED(KILL),  NAMED(USR1), NAMED(SEGV), NAMED(USR2),
      NAMED(PIPE), NAMED(ALRM), NAMED(TERM),  NAMED(CONT), NAMED(STOP), NAMED(TSTP),
      NAMED(XCPU), NAMED(XFSZ), NAMED(WINCH), NAMED(SYS),
  };
#undef NAMED
  return (size_t)number < LENGTH(names) ? names[number] : NULL;
}

void bind_open_process(lua_State *L) {
  static const luaL_Reg functions[] = {
      {"start_supervisor", start_supervisor},
      {"start_program", start_program},
      {"start_self", start_self},
      {"start_starter", start_starter},
      {"serve_as_starter", serve_as_starter},
      {"wait_for_child", wait_for_child},
      {"run", run},
      {"set_signal", set_signal},
      {"take_signal", take_signal},
      {"raise_signal", raise_signal},
      {"start_stack_dump", start_stack_dump},
      {"write_final_snapshot", write_final_snapshot},
      {0},
  };
  luaL_register(L, NULL, functions);
  bind_push_section(L, "signals");
  for (int number = 1; number < SIGRTMIN; number++) {
    const char *name = signal_name(number);
    if (name) {
      bind_set_number(L, name, number);
    }
  }
}
