// The Lua state.
#pragma once

// Runs the module distrun.main in a new state, and returns the exit status that it gives.
// `link` is a rank's descriptor to its supervisor, or -1.
int state_run(int argc, char **argv, int link);
