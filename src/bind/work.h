// A work is one call from Lua. It has one request, or two for a sendrecv, and says how their
// outcome becomes Lua values. The work of a blocking call lies on the C stack. The work of an async
// call is the userdata that the script gets (see bind/async_work.h).
#pragma once

#include "bind/group.h"
#include "core/request.h"

struct work {
  // work_clear clears the fields before `group`.
  enum bind_tag tag;
  bool async;
  bool is_retaining;     // the work keeps its group and its tensors from being freed
  bool is_cancelled;     // the script has called cancel
  bool returns_number;   // the result is `number`, and not a tensor
  bool returns_rows;     // there is a second result: the rows that were received from each member
  bool returns_list;     // the result is a list of the output's numbers
  bool returns_objects;  // the result is a list of the strings that the members sent
  struct tensor *prefix; // for a scan, where its result goes
  int result;            // the stack index of the result, or 0 if the result is nil
  int finish;        // the stack index of a function that makes the results of an async work, or 0
  int request_count; // 0 if its only peers are dist.NONE
  uint32_t message_tag;
  struct group_handle *handle; // in an async work, valid only until the call that starts it returns

  struct group *group;
  uint64_t timeout;
  bool timeout_pauses; // the timeout is the default one, which pauses for guards and suspensions
  size_t equal_rows;   // the rows that each member sends, if the request has no receive_rows
  int rank;            // for a scan, ours in the group, which a signal handler may free meanwhile
  double number;
  struct tensor scalar; // wraps `number`, or an object's bytes
  struct storage scalar_storage;
  struct storage *retained[4]; // of each request's input and output

  // work_save_origin sets these fields.
  char group_name[CONTROL_GROUP_NAME_BYTES];
  char location[256];

  // bind/instrument.c sets these fields.
  uint64_t ordinal; // the call's number among this rank's calls
  uint64_t began;
  bool corrupts; // an injected fault flips a bit of the result

  struct request requests[2];
};

// Clears the work of a blocking call. The later fields are set before they are read.
static inline void work_clear(struct work *work) { memset(work, 0, offsetof(struct work, group)); }

// Gives a cleared work its group and its timeout. `timeout` is the stack index of that option, or 0
// for the default.
void work_begin(lua_State *L, struct work *work, struct group_handle *handle, int timeout,
                const char *call);

#define WORK_NO_PEER (-3)
// Reads a member's rank, dist.NONE as WORK_NO_PEER, or the sender dist.ANY as GROUP_ANY.
int work_check_peer(lua_State *L, const struct work *work, int index, bool receiving,
                    const char *call);
// `index` is that of the option, or 0.
void work_read_tag(lua_State *L, struct work *work, int index, const char *call);

// Adds a request. It is a collective if `peer` is -1, and otherwise a send or a receive.
struct request *work_add(lua_State *L, struct work *work, enum call_name name, int peer,
                         bool receiving, const char *call);

// Sets the repetition of the next request that any work adds. It must outlive that request.
void work_repeat_next(const struct repetition *repetition);

// Saves the group's name and the script's line in the work, for use after the call has returned.
void work_save_origin(lua_State *L, struct work *work);

// Runs a blocking work. Pushes its results and returns how many there are, or raises its failure.
int work_run(lua_State *L, struct work *work);

// The functions below are the steps of work_run, which async work takes at different times.

// Records the work as this rank's last call, and applies --trace and --inject to it.
void work_record_call(lua_State *L, struct work *work);

// Keeps the work's group and tensors from being freed, until work_release.
void work_retain(struct work *work);
// Does nothing unless the work is retaining.
void work_release(struct work *work);

// Waits until all requests are done. If a signal handler raises an error meanwhile, cancels the
// requests, and returns false with that error on the stack.
bool work_wait(lua_State *L, struct work *work);

// Whether its requests are all done, or one has failed.
bool work_is_decided(const struct work *work);
// Waits until one of these async works is decided, or for the deadline. It returns false as
// work_wait does, but cancels nothing.
bool work_wait_for_any(lua_State *L, struct work *const *works, size_t count, uint64_t deadline);

// Returns the request that has failed, or NULL. If both halves of a sendrecv have failed, returns
// the half whose failure made us cancel the other.
const struct request *work_failed_request(const struct work *work);
// Pushes the error value for a request of the work that has failed.
void work_push_failure(lua_State *L, const struct work *work, const struct request *request);
void work_free_failures(struct work *work);
