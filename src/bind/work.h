// A call from Lua: its requests, and how their outcome becomes values or an error. A blocking
// call's work lies on the C stack; an async one's is the userdata that the script gets.
#pragma once

#include "bind/group.h"
#include "core/request.h"

struct work {
  enum bind_tag tag;
  bool async;
  bool holding;        // it keeps its group and tensors from being freed
  bool returns_number; // in place of a tensor
  bool returns_rows;   // the first request's receive rows, second
  int result;          // where on the stack the result is, or 0 for nil
  int request_count;
  struct group_handle *handle; // of an async work: valid only during its call
  struct group *group;
  uint64_t timeout;
  bool timeout_pauses;
  size_t equal_rows; // what each member sends, where the request has no receive rows
  double number;
  struct tensor scalar; // wraps the number, or an object's bytes
  struct storage scalar_storage;
  struct storage *held[4];
  char group_name[CONTROL_GROUP_NAME_BYTES]; // these two are set by work_note_origin
  char location[256];
  uint64_t ordinal, began; // these three by bind/instrument.c
  bool corrupts;
  struct request requests[2];
};

// Returns `blocking`, cleared, or a new userdata on the stack if the option at `async` says so.
struct work *work_begin(lua_State *L, struct work *blocking, struct group_handle *handle, int async,
                        int timeout, const char *call);

// Adds a collective, or with a `peer` of 0 or more a send or a receive.
struct request *work_add(lua_State *L, struct work *work, enum call_name name, int peer,
                         bool receiving, const char *call);

// Gives the next request these `repeats`.
void work_repeat_next(size_t repeats);

// Keeps the group's name and the caller's line, for when the call has returned.
void work_note_origin(lua_State *L, struct work *work);

// Runs the work. Pushes its results, or the work itself if async, and returns how many.
int work_run(lua_State *L, struct work *work);

// Lets go of async work that has finished but that the script has not waited for. Work that
// has failed is kept until somebody asks, unless its group is `recovered`.
void work_forget_finished(lua_State *L, const struct group *recovered);
