// Copies the facts of a failure into a Lua table, from which distrun.util.failure makes the error
// value and its message.
#include "bind/failure.h"

#include "bind/in_flight.h"

// Sets the field `key` of the table on top of the stack to the list of the world ranks in `set`.
static void set_ranks(lua_State *L, const char *key, const struct failure *failure,
                      enum failure_set set) {
  lua_newtable(L);
  for (int rank = 0, count = 0; rank < failure->world_size; rank++) {
    if (failure_has(failure, set, rank)) {
      lua_pushinteger(L, rank);
      lua_rawseti(L, -2, ++count);
    }
  }
  lua_setfield(L, -2, key);
}

// Sets the field `calls` to a table from each member's world rank to the text of its call. The
// table is empty if the failure does not have the calls.
static void set_calls(lua_State *L, const struct failure *failure, const struct group *group) {
  lua_newtable(L);
  for (int member = 0; failure->has_calls && member < failure->members; member++) {
    const struct call *call = &failure_calls(failure)[member];
    int rank_in_group = member;
    bool receiving = false;
    if (call_is_send(call)) { // the gate is a channel, whose member 1 is the receiver
      receiving = member == 1;
      rank_in_group = receiving ? call->root : (int)call->sender;
    }
    lua_pushstring(L, call_describe(call, receiving).text);
    lua_rawseti(L, -2, group->world_ranks[rank_in_group]);
  }
  lua_setfield(L, -2, "calls");
}

RARE void bind_push_failure(lua_State *L, const struct request *request, const char *group_name,
                            const char *location) {
  const struct failure *failure = request->failure;
  in_flight_note_failure_given();
  bind_push_function(L, "distrun.util.failure", "from_facts");
  lua_newtable(L);
  bind_set_text(L, "kind", failure_kind_name(failure->kind));
  bind_set_text(L, "detail", failure->detail.text);
  bind_set_text(L, "group", group_name);
  bind_set_text(L, "location", location);
  bind_set_number(L, "seconds", failure->seconds);
  if (call_is_send(&failure->call)) {
    bind_set_text(L, "call", call_describe(&request->call, request->receiving).text);
  } else {
    // The call that failed may be an earlier one than this request, since a group refuses every
    // call after a failed collective.
    bind_set_text(L, "call", call_describe(&failure->call, false).text);
    bind_set_number(L, "sequence", (double)failure->sequence);
  }
  if (failure->relayed_by >= 0) {
    bind_set_number(L, "relayed_by", failure->relayed_by);
  }
  set_ranks(L, "ranks", failure, FAILURE_CULPRITS);
  set_ranks(L, "origins", failure, FAILURE_ORIGINS);
  set_calls(L, failure, request->group);
  lua_call(L, 1, 1);
}
