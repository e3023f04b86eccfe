// Makes the Lua state, and runs distrun.main in it. Each embedded module is loaded when it is first
// required.
#include "host/lua_state.h"

#include <lauxlib.h>
#include <lualib.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bind/bind.h"
#include "bind/interrupt.h"
#include "bind/modules.h"
#include "host/luv_module.h"

#define FIRST_COLLECTION_KIB 1024
#ifndef MADV_POPULATE_WRITE // The headers of glibc 2.28 lack it.
#define MADV_POPULATE_WRITE 23
#endif

// The arguments and the result of run_main.
struct run {
  int argc;
  char **argv;
  int link;
  int status;
};

static int load_module(lua_State *L) {
  const struct module *module = lua_touserdata(L, lua_upvalueindex(1));
  if (luaL_loadbuffer(L, (const char *)module->bytecode, module->bytes, module->name) != 0) {
    return lua_error(L);
  }
  lua_pushstring(L, module->name);
  lua_call(L, 1, 1);
  return 1;
}

static int compare_name(const void *name, const void *module) {
  return strcmp(name, ((const struct module *)module)->name);
}

// The __index of package.preload. A process loads few of our modules, so each gets its loader only
// when it is required.
static int find_loader(lua_State *L) {
  const char *name = lua_type(L, 2) == LUA_TSTRING ? lua_tostring(L, 2) : "";
  void *module = bsearch(name, modules, module_count, sizeof *modules, compare_name);
  if (!module) {
    return 0;
  }
  lua_pushlightuserdata(L, module);
  lua_pushcclosure(L, load_module, 1);
  return 1;
}

static void preload_modules(lua_State *L) {
  lua_getglobal(L, "package");
  lua_getfield(L, -1, "preload");
  lua_newtable(L);
  lua_pushcfunction(L, find_loader);
  lua_setfield(L, -2, "__index");
  lua_setmetatable(L, -2);
  lua_pushcfunction(L, bind_open);
  lua_setfield(L, -2, "distrun.native");
  lua_pushcfunction(L, luv_module_open);
  lua_setfield(L, -2, "luv");
  lua_pop(L, 2);
}

static int add_traceback(lua_State *L) {
  lua_getglobal(L, "tostring");
  lua_insert(L, 1);
  lua_call(L, 1, 1);
  luaL_traceback(L, L, lua_tostring(L, 1), 1);
  return 1;
}

static int run_main(lua_State *L) {
  struct run *run = lua_touserdata(L, 1);
  // Start-up makes little garbage, so the first collection is put off until the heap has grown to
  // FIRST_COLLECTION_KIB.
  lua_gc(L, LUA_GCSETPAUSE, FIRST_COLLECTION_KIB * 100 / lua_gc(L, LUA_GCCOUNT, 0));
  lua_gc(L, LUA_GCRESTART, -1);
  lua_gc(L, LUA_GCSETPAUSE, 200);
  luaL_openlibs(L);
  preload_modules(L);
  lua_pushcfunction(L, add_traceback);
  int handler = lua_gettop(L);
  bind_push_function(L, "distrun.main", "run");
  lua_createtable(L, run->argc, 0);
  for (int i = 0; i < run->argc; i++) {
    lua_pushstring(L, run->argv[i]);
    lua_rawseti(L, -2, i);
  }
  lua_pushinteger(L, run->link);
  if (lua_pcall(L, 2, 1, handler) != 0) {
    return lua_error(L);
  }
  run->status = (int)lua_tointeger(L, -1);
  return 0;
}

#ifdef __SANITIZE_ADDRESS__
// LuaJIT's own allocator would hide userdata, and the pointers in it, from the sanitizer.
static void *allocate(void *unused, void *memory, size_t old_bytes, size_t bytes) {
  if (bytes == 0) {
    free(memory);
    return NULL;
  }
  // LuaJIT of March 2022 takes a missing key for a present one if its global state, which is the
  // first block, has the same low 32 address bits as the table. The sanitizer's small blocks often
  // have equal low bits, because each size has a region of its own. So the first block is made
  // large, since the sanitizer maps a large block separately.
  static bool is_first = true;
  if (is_first) {
    bytes = size_max(bytes, MIB);
    is_first = false;
  }
  return realloc(memory, bytes);
}
// LuaJIT keeps pointers into the middle of its compiler's buffers, or before their start, so the
// leak check takes those buffers for leaked. PMIx has leaks of its own.
const char *__lsan_default_suppressions(void) { return "leak:lj_mem_realloc\nleak:libpmix"; }
const char *__lsan_default_options(void) { return "print_suppressions=0"; }
#define open_state(is_rank) lua_newstate(allocate, NULL)
#define close_state lua_close
#else
// LuaJIT's allocator would give a larger block a mapping of its own, and not keep it once freed.
#define HEAP_BLOCK_BYTES (120 * KIB)
// The modules that every rank loads fill three such blocks, and those of a job's owner fill eight.
#define RANK_HEAP_BLOCKS 3
#define OWNER_HEAP_BLOCKS 8

// Page faults are a quarter of a short job's time. So the heap that start-up will need gets its
// pages with a few system calls. A kernel before 5.14 refuses those, which does no harm.
static lua_State *open_state(bool is_rank) {
  lua_State *L = luaL_newstate();
  if (!L) {
    return NULL;
  }
  void *state;
  lua_Alloc allocate = lua_getallocf(L, &state);
  char *blocks[OWNER_HEAP_BLOCKS];
  int count = 0;
  while (count < (is_rank ? RANK_HEAP_BLOCKS : OWNER_HEAP_BLOCKS) &&
         (blocks[count] = allocate(state, NULL, 0, HEAP_BLOCK_BYTES))) {
    size_t offset = (uintptr_t)blocks[count] % (size_t)getpagesize();
    (void)madvise(blocks[count++] - offset, offset + HEAP_BLOCK_BYTES, MADV_POPULATE_WRITE);
  }
  while (count > 0) {
    allocate(state, blocks[--count], HEAP_BLOCK_BYTES, 0);
  }
  return L;
}

static lua_Alloc luajit_allocate;
static const void *newest_table;
static jmp_buf finalizers_done;

static void *allocate_until_finalized(void *state, void *memory, size_t old_bytes, size_t bytes) {
  if (memory == newest_table) {
    longjmp(finalizers_done, 1);
  }
  return luajit_allocate(state, memory, old_bytes, bytes);
}

// The state is closed so that its finalizers run. After them, lua_close frees every object, newest
// first, which is wasted on a process that is about to exit. So we leave lua_close as soon as it
// frees a table that is alive until then.
static void close_state(lua_State *L) {
  lua_newtable(L);
  newest_table = lua_topointer(L, -1);
  (void)luaL_ref(L, LUA_REGISTRYINDEX);
  void *state;
  luajit_allocate = lua_getallocf(L, &state);
  lua_setallocf(L, allocate_until_finalized, state);
  if (setjmp(finalizers_done) == 0) {
    lua_close(L);
  }
}
#endif

int state_run(int argc, char **argv, int link) {
  lua_State *L = open_state(link >= 0);
  if (!L) {
    (void)fputs("distrun: out of memory\n", stderr);
    return 1;
  }
  interrupt_attach(L);
  struct run run = {argc, argv, link, 1};
  if (lua_cpcall(L, run_main, &run) != 0) {
    (void)fprintf(stderr, "distrun: internal error: %s\n", lua_tostring(L, -1));
  }
  interrupt_attach(NULL);
  close_state(L);
  // Lua's print does not report a failed write, so the check is made here.
  if (run.status == 0 && (fflush(stdout) != 0 || ferror(stdout))) {
    (void)fputs("distrun: cannot write standard output\n", stderr);
    return 1;
  }
  return run.status;
}
