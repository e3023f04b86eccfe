// Finding and loading a vendor's library.
#include "base/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/descendants.h"
#include "base/process.h"

static void *open_file(const struct library *library, const char *path) {
  return dlopen(path, RTLD_NOW | (library->is_global ? RTLD_GLOBAL : RTLD_LOCAL));
}

// Looks for the library in each of its `folders` below a directory. That directory is the first
// `length` bytes of `prefix`, taken literally, followed by `suffix`, which may have wildcards.
static void *open_below(struct library *library, const char *prefix, size_t length,
                        const char *suffix) {
  struct buffer pattern = {0};
  for (size_t i = 0; i < length; i++) {
    if (strchr("*?[\\", prefix[i])) {
      buffer_append(&pattern, "\\", 1);
    }
    buffer_append(&pattern, &prefix[i], 1);
  }
  void *handle = NULL;
  for (const char *const *folder = library->folders; *folder && !handle; folder++) {
    text_format(buffer_reserve(&pattern, PATH_MAX), PATH_MAX, "%s/%s/%s", suffix, *folder,
                library->soname);
    glob_t found = {0};
    (void)glob(pattern.data, 0, NULL, &found);
    for (size_t i = 0; i < found.gl_pathc && !handle; i++) {
      handle = open_file(library, found.gl_pathv[i]);
      if (!handle) {
        library->state = LIBRARY_BROKEN;
        error_set(&library->error, "%s", dlerror());
      }
    }
    globfree(&found);
  }
  buffer_free(&pattern);
  return handle;
}

// Looks for the library below one entry of its `places`.
static void *search_place(struct library *library, const char *place) {
  const char *directories = place; // separated by colons
  const char *suffix = "";
  int name_length = (int)strcspn(place, "/");
  if (name_length > 0) {
    char variable[64];
    text_format(variable, sizeof variable, "%.*s", name_length, place);
    directories = getenv(variable);
    suffix = place + name_length;
  }
  void *handle = NULL;
  for (const char *next = directories; next && *next && !handle;) {
    size_t length = strcspn(next, ":");
    if (*next == '/') { // relative directories are not searched
      handle = open_below(library, next, length, suffix);
    }
    next += length + (next[length] == ':');
  }
  return handle;
}

static void *search_places(struct library *library) {
  void *handle = NULL;
  for (const char *const *place = library->directories; *place && !handle; place++) {
    handle = search_place(library, *place);
  }
  return handle;
}

// Stores in `path` the path `folder`/`name`, taken from the directory of the program that the
// process `pid` runs. Returns whether that file exists.
static bool find_near(pid_t pid, const char *folder, const char *name, char path[PATH_MAX]) {
  char program[PATH_MAX];
  text_format(path, PATH_MAX, "/proc/%d/exe", pid);
  if (!realpath(path, program)) {
    return false;
  }
  *strrchr(program, '/') = '\0';
  text_format(path, PATH_MAX, "%s/%s/%s", program, folder, name);
  return access(path, F_OK) == 0;
}

static void *open_from_default_paths(const struct library *library) {
  char path[PATH_MAX];
  if (library->is_ours && (find_near(getpid(), ".", library->soname, path) ||
                           find_near(getpid(), "../lib/distrun", library->soname, path))) {
    return open_file(library, path);
  }
  if (library->prefers_launcher_copy) {
    for (pid_t pid = getppid(); pid > 1; pid = descendants_parent_of(pid)) {
      if (find_near(pid, "../lib", library->soname, path)) {
        return open_file(library, path);
      }
    }
  }
  for (const char *const *name = library->other_sonames; name && *name; name++) {
    void *handle = open_file(library, *name);
    if (handle) {
      return handle;
    }
  }
  return open_file(library, library->soname);
}

static void *open_library(struct library *library) {
  const char *named = getenv(library->variable);
  bool is_named = named && *named;
  void *handle = is_named ? open_file(library, named) : open_from_default_paths(library);
  if (handle) {
    return handle;
  }
  const char *reason = dlerror();
  // The loader's message starts with the bare soname only if the loader found no such file.
  size_t length = strlen(library->soname);
  bool absent = !is_named && strncmp(reason, library->soname, length) == 0;
  library->state = absent ? LIBRARY_ABSENT : LIBRARY_BROKEN;
  if (absent) {
    error_set(&library->error, "%s was not found; %s can name it", library->soname,
              library->variable);
  } else {
    error_set(&library->error, "cannot load %s: %s", is_named ? library->variable : library->soname,
              reason);
  }
  if (is_named || !library->folders) {
    return NULL;
  }
  return search_places(library);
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
      error_set(&library->error, "%s has no %s; it is too old, or another library", library->path,
                symbol->name);
      return;
    }
  }
}

bool library_load(struct library *library, struct error *error) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  if (library->state == LIBRARY_UNTRIED) {
    load(library);
  }
  pthread_mutex_unlock(&lock);
  return library->state == LIBRARY_LOADED || error_set(error, "%s", library->error.text);
}

bool library_is_installed(struct library *library, struct error *error) {
  return library_load(library, error) || library->state != LIBRARY_ABSENT;
}
