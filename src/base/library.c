// Finding and loading a vendor's library.
#include "base/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

// `suffix` may have wildcards, while the first `length` bytes of `prefix` are taken as they are.
static void *open_below(struct library *library, const char *prefix, size_t length,
                        const char *suffix) {
  struct buffer pattern = {0};
  for (size_t i = 0; i < length; i++) {
    buffer_append(&pattern, "\\", strchr("*?[\\", prefix[i]) != NULL);
    buffer_append(&pattern, &prefix[i], 1);
  }
  void *handle = NULL;
  for (const char *const *folder = library->folders; length > 0 && *folder && !handle; folder++) {
    text_format(buffer_reserve(&pattern, PATH_MAX), PATH_MAX, "%s/%s/%s", suffix, *folder,
                library->soname);
    glob_t found = {0};
    (void)glob(pattern.data, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && !handle; i++) {
      handle = dlopen(found.gl_pathv[i], RTLD_NOW | RTLD_LOCAL);
      if (!handle) {
        problem_set(&library->problem, "%s", dlerror());
      }
    }
    globfree(&found);
  }
  buffer_free(&pattern);
  return handle;
}

static void *search(struct library *library) {
  // Each variable is a list of places, like PATH, whose folders lead to Python installations.
  static const char *const places[][2] = {
      {"VIRTUAL_ENV", ""}, {"CONDA_PREFIX", ""}, {"CUDA_HOME", ""},
      {"CUDA_PATH", ""},   {"HOME", "/.local"},  {"PATH", "/.."},
  };
  void *handle = NULL;
  for (size_t i = 0; i < LENGTH(places) && !handle; i++) {
    for (const char *next = getenv(places[i][0]); next && *next && !handle;) {
      size_t length = strcspn(next, ":");
      handle = open_below(library, next, *next == '/' ? length : 0, places[i][1]);
      next += length + (next[length] == ':');
    }
  }
  return handle ? handle : open_below(library, "/usr/local", strlen("/usr/local"), "/cuda");
}

static void *open_library(struct library *library) {
  const char *named = getenv(library->variable);
  bool is_named = named && *named;
  void *handle = dlopen(is_named ? named : library->soname, RTLD_NOW | RTLD_LOCAL);
  if (handle) {
    return handle;
  }
  const char *error = dlerror();
  // The loader starts with the bare name only if it found no such file.
  size_t length = strlen(library->soname);
  bool absent = !is_named && strncmp(error, library->soname, length) == 0;
  library->state = absent ? LIBRARY_ABSENT : LIBRARY_BROKEN;
  if (absent) {
    problem_set(&library->problem, "%s was not found; %s can name it", library->soname,
                library->variable);
  } else {
    problem_set(&library->problem, "cannot load %s: %s",
                is_named ? library->variable : library->soname, error);
  }
  return !is_named && library->folders ? search(library) : NULL;
}

static void load(struct library *library) {
  void *handle = open_library(library);
  if (!handle) {
    return;
  }
  struct link_map *map;
  text_format(library->path, sizeof library->path, "%s",
              dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : library->soname);
  library->state = LIBRARY_LOADED;
  for (const struct library_symbol *symbol = library->symbols; symbol->name; symbol++) {
    void *address = dlsym(handle, symbol->name);
    memcpy(symbol->pointer, &address, sizeof address);
    if (!address && !symbol->optional) {
      library->state = LIBRARY_BROKEN;
      problem_set(&library->problem, "%s has no %s; it is too old, or another library",
                  library->path, symbol->name);
      return;
    }
  }
}

bool library_load(struct library *library, struct problem *problem) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  if (library->state == LIBRARY_UNTRIED) {
    load(library);
  }
  pthread_mutex_unlock(&lock);
  return library->state == LIBRARY_LOADED || problem_set(problem, "%s", library->problem.text);
}
