// A Lua module that runs libFuzzer on a function. Steps from one Lua line to the next are its
// coverage.
#include <lauxlib.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST_ARGUMENTS 32

int LLVMFuzzerRunDriver(int *argc, char ***argv, int (*test)(const uint8_t *, size_t));

__attribute__((used, section("__libfuzzer_extra_counters"))) static uint8_t counters[1 << 14];
static lua_State *state;
static size_t last_place;

static void on_line(lua_State *L, lua_Debug *event) {
  lua_getinfo(L, "S", event);
  size_t place = (size_t)event->lastlinedefined * 7919 + (size_t)event->currentline * 31;
  counters[(place ^ last_place / 2) % sizeof counters]++;
  last_place = place;
}

static int test(const uint8_t *data, size_t size) {
  last_place = 0;
  lua_pushvalue(state, 1);
  lua_pushlstring(state, (const char *)data, size);
  if (lua_pcall(state, 1, 0, 0) != 0) {
    (void)fprintf(stderr, "%s\n", lua_tostring(state, -1));
    abort();
  }
  return 0;
}

// run(function, libFuzzer's arguments...) ends the process. Any error of the function is a finding.
static int run(lua_State *L) {
  char *words[MOST_ARGUMENTS + 1] = {"fuzz"};
  char **argv = words;
  int argc = lua_gettop(L);
  luaL_argcheck(L, argc <= MOST_ARGUMENTS, argc, "too many");
  for (int i = 2; i <= argc; i++) {
    words[i - 1] = (char *)luaL_checkstring(L, i);
  }
  state = L;
  lua_sethook(L, on_line, LUA_MASKLINE, 0);
  exit(LLVMFuzzerRunDriver(&argc, &argv, test));
}

int luaopen_fuzz_driver(lua_State *L) {
  lua_pushcfunction(L, run);
  return 1;
}
