// The fast path: small blocking collectives that never touch the Lua state.
#pragma once

struct group_handle;
struct tensor_handle;

// `handle` is the group, or NULL for the world. Returns a negative number if the call has not been
// made, and the caller must then make it on the full path. Otherwise all_to_all returns the number
// of rows that each member has sent to this rank, and the other calls return 0.
typedef int fast_path_function(const struct group_handle *handle, const struct tensor_handle *data,
                               const struct tensor_handle *out, int op_or_root);

// Returns the function for the collective with this name, or NULL if that collective has no fast
// path.
fast_path_function *fast_path_find(const char *name);
