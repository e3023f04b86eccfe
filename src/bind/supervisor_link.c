// Sends the supervisor messages from C, among them the last one of a rank that cannot abort a call.
#include "bind/supervisor_link.h"

#include <sys/wait.h>
#include <unistd.h>

#include "backend/blocking_call.h"
#include "base/clock.h"
#include "bind/exit_status.h"
#include "bind/link.h"

// Another launcher kills the whole job as soon as a rank fails. So such a rank waits this long for
// the report, after which it is dismissed.
#define DISMISSAL_SECONDS 5

static struct link_handle *own_link; // distrun.process.supervisor_link keeps it alive

void supervisor_link_send(const union message *message) {
  if (own_link) {
    (void)bind_link_send(own_link, message);
  }
}

static void list_ranks(const struct failure *failure, enum failure_set set, struct buffer *ranks) {
  for (int rank = 0; rank < failure->world_size; rank++) {
    if (failure_has(failure, set, rank)) {
      buffer_append(ranks, &rank, sizeof rank);
    }
  }
}

// Without this, the end of this rank would be taken for the job's cause.
static void report_unraised_failure(const struct gate *gate) {
  const struct failure *failure = gate->failure;
  struct buffer ranks = {0};
  struct buffer origins = {0};
  list_ranks(failure, FAILURE_CULPRITS, &ranks);
  list_ranks(failure, FAILURE_ORIGINS, &origins);
  struct call_text call = call_describe(&failure->call, gate->is_channel && gate->member == 1);
  supervisor_link_send(MESSAGE(
      unraised_failure, .rank = control.self->rank,
      .failure_kind = field_of_text(failure_kind_name(failure->kind)),
      .ranks = field_of_buffer(&ranks), .origins = field_of_buffer(&origins),
      .group = field_of_text(gate->group_name),
      .call_number = gate->is_channel ? MESSAGE_NONE : (long long)failure->sequence,
      .call = field_of_text(call.text), .location = field_of_text(control.self->last_call.location),
      .detail = field_of_text(failure->detail.text), .seconds = failure->seconds));
  exit_status_publish(W_EXITCODE(1, 0));
  if (own_link && getppid() != control.shared->supervisor_pid) {
    supervisor_link_send(MESSAGE(leave, .status = 1));
    sleep(DISMISSAL_SECONDS);
  }
}

// set_supervisor_link(link or nil)
static int set_supervisor_link(lua_State *L) {
  own_link = lua_isnoneornil(L, 1) ? NULL : bind_check_link(L);
  blocking_call_on_abort(report_unraised_failure);
  return 0;
}

void bind_open_supervisor_link(lua_State *L) {
  luaL_register(L, NULL, (luaL_Reg[]){{"set_supervisor_link", set_supervisor_link}, {0}});
}
