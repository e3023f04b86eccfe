// Compiles Lua modules into a C table of bytecode, with the very LuaJIT that will load it.
// Usage: embed OUTPUT.c NAME FILE [NAME FILE]...
#include <lauxlib.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bind/modules.h"

static const char *read_file(lua_State *L, void *file, size_t *bytes) {
  static char text[4096];
  *bytes = fread(text, 1, sizeof text, file);
  return text;
}

static int write_bytes(lua_State *L, const void *data, size_t bytes, void *output) {
  for (size_t i = 0; i < bytes; i++) {
    (void)fprintf(output, "%d,%s", ((const unsigned char *)data)[i], i % 32 == 31 ? "\n" : "");
  }
  return ferror(output);
}

static int embed(lua_State *L, FILE *output, int index, const char *name, const char *path) {
  FILE *file = fopen(path, "rb");
  if (!file) {
    perror(path);
    return 1;
  }
  int failed = lua_load(L, read_file, file, lua_pushfstring(L, MODULES_CHUNK_PREFIX "%s", name));
  (void)fclose(file);
  if (failed) {
    (void)fprintf(stderr, "%s: %s\n", path, lua_tostring(L, -1));
    return 1;
  }
  (void)fprintf(output, "static const unsigned char module%d[] = {\n", index);
  failed = lua_dump(L, write_bytes, output);
  (void)fputs("};\n", output);
  lua_settop(L, 0);
  return failed;
}

static int compare_names(const void *a, const void *b) {
  return strcmp(*(char *const *)a, *(char *const *)b);
}

int main(int argc, char **argv) {
  lua_State *L = luaL_newstate();
  FILE *output = L && argc % 2 == 0 ? fopen(argv[1], "w") : NULL;
  if (!output) {
    (void)fputs("usage: embed OUTPUT.c NAME FILE [NAME FILE]...\n", stderr);
    return 2;
  }
  size_t count = (size_t)(argc - 2) / 2;
  qsort(argv + 2, count, 2 * sizeof *argv, compare_names);
  int failed = 0;
  (void)fputs("#include \"bind/modules.h\"\n", output);
  for (int i = 2; i < argc; i += 2) {
    failed |= embed(L, output, i, argv[i], argv[i + 1]);
  }
  (void)fputs("const struct module modules[] = {\n", output);
  for (int i = 2; i < argc; i += 2) {
    (void)fprintf(output, "{\"%s\", module%d, sizeof module%d},\n", argv[i], i, i);
  }
  (void)fprintf(output, "};\nconst size_t module_count = %zu;\n", count);
  if (fclose(output) != 0 || failed) {
    (void)remove(argv[1]);
    return 1;
  }
  lua_close(L);
  return 0;
}
