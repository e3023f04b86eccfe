// A write that gives up at a deadline. Standard output and error are shared with the user's shell,
// so they cannot be made non-blocking, and a poll proves nothing while a supervisor writes to them
// too. So a timer's signal interrupts the write.
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "bind/bind.h"
#include "bind/interrupt.h"

// The timer repeats, since its first signal may come just before a write begins.
#define REPEAT_INTERVAL (10 * CLOCK_MILLISECOND)

static void pass_to_script_thread(int number) {
  int saved_errno = errno;
  interrupt_pass_to_script_thread(number);
  errno = saved_errno;
}

// Returns 0, or the number of the error.
static int write_until(int descriptor, const char *bytes, size_t length, uint64_t deadline) {
  while (length > 0) {
    if (clock_now() >= deadline) {
      return ETIMEDOUT;
    }
    ssize_t written = write(descriptor, bytes, length);
    if (written >= 0) {
      bytes += written;
      length -= (size_t)written;
    } else if (errno == EAGAIN) { // Somebody else has made the descriptor non-blocking.
      (void)poll(&(struct pollfd){descriptor, POLLOUT, 0}, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

// timed_write(descriptor, bytes, deadline) gives nothing, or else the text of the error and whether
// that is the deadline.
static int timed_write(lua_State *L) {
  int descriptor = (int)luaL_checkinteger(L, 1);
  size_t length;
  const char *bytes = luaL_checklstring(L, 2, &length);
  uint64_t deadline = clock_from_seconds(luaL_checknumber(L, 3));
  struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGRTMIN};
  struct itimerspec times = {.it_interval = clock_timespec(REPEAT_INTERVAL),
                             .it_value = clock_timespec(deadline)};
  timer_t timer;
  sigaction(SIGRTMIN, &(struct sigaction){.sa_handler = pass_to_script_thread}, NULL);
  // Without a timer the write can block, which is better than losing the bytes.
  bool has_timer = timer_create(CLOCK_MONOTONIC, &event, &timer) == 0;
  if (has_timer) {
    (void)timer_settime(timer, TIMER_ABSTIME, &times, NULL);
  }
  int error_number = write_until(descriptor, bytes, length, deadline);
  if (has_timer) {
    (void)timer_delete(timer);
  }
  if (error_number == 0) {
    return 0;
  }
  lua_pushstring(L, strerror(error_number));
  lua_pushboolean(L, error_number == ETIMEDOUT);
  return 2;
}

void bind_open_timed_write(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"timed_write", timed_write}, {0}});
}
