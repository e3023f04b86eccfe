// Small collectives without the Lua state.
#pragma once

struct group_handle;
struct tensor_handle;

// Takes a group or NULL for the world, the data, `out`, and the op or the root. Gives a negative
// number if the call has not been made.
typedef int fast_path_function(const struct group_handle *handle, const struct tensor_handle *data,
                               const struct tensor_handle *out, int choice);

// NULL for a call that has none.
fast_path_function *fast_path_find(const char *name);
