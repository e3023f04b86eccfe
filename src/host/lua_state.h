// The Lua state.
#pragma once

// Runs the module distrun.main in a new Lua state, and returns the exit status that the module
// returns. In a rank, `link` is the descriptor of the link to its supervisor. Otherwise it is -1.
int state_run(int argc, char **argv, int link);
