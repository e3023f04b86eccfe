// Finding and loading a vendor's library.
#include "base/library.h"

#include <dirent.h>
#include <dlfcn.h>
#include <glob.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *open_file(const struct library *library, const char *path) {
  return dlopen(path, RTLD_NOW | (library->is_global ? RTLD_GLOBAL : RTLD_LOCAL));
}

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

static void *search(struct library *library) {
  void *handle = NULL;
  for (const char *const *last_call = library->places; *last_call && !handle; last_call++) {
    char variable[64];
    int name_length = (int)strcspn(*last_call, "/");
    text_format(variable, sizeof variable, "%.*s", name_length, *last_call);
    for (const char *next = name_length ? getenv(variable) : *last_call;
         next && *next && !handle;) {
      size_t length = strcspn(next, ":");
      handle = open_below(library, next, *next == '/' ? length : 0,
                          name_length ? *last_call + name_length : "");
      next += length + (next[length] == ':');
    }
  }
  return handle;
}

// Gives the file `name` in a folder beside that of a process's program, if it is there.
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

// The archive carries what our modules need, for machines that lack it. The system's copies come
// first, since other libraries would get ours too. Each round loads those whose own needs are met.
static void load_carried_libraries(void) {
  char folder[PATH_MAX];
  struct dirent **entries;
  int count = find_near(getpid(), "../lib/distrun", "support", folder)
                  ? scandir(folder, &entries, NULL, NULL)
                  : -1;
  for (int round = 0; round < count; round++) {
    for (int i = 0; i < count; i++) {
      char path[PATH_MAX];
      text_format(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
      if (*entries[i]->d_name != '.' && !dlopen(entries[i]->d_name, RTLD_NOW)) {
        (void)dlopen(path, RTLD_NOW);
      }
    }
  }
  for (int i = 0; i < count; i++) {
    free(entries[i]);
  }
  free(count < 0 ? NULL : entries);
}

// 0 if it is not known.
static pid_t parent_of(pid_t pid) {
  char text[256];
  text_format(text, sizeof text, "/proc/%d/stat", pid);
  FILE *file = fopen(text, "re");
  const char *name_end = file && fgets(text, sizeof text, file) ? strrchr(text, ')') : NULL;
  if (file) {
    (void)fclose(file);
  }
  return name_end && strlen(name_end) > 4 ? (pid_t)strtol(name_end + 4, NULL, 10) : 0;
}

static void *open_unnamed(const struct library *library) {
  char path[PATH_MAX];
  if (library->is_ours && (find_near(getpid(), ".", library->soname, path) ||
                           find_near(getpid(), "../lib/distrun", library->soname, path))) {
    load_carried_libraries();
    return open_file(library, path);
  }
  for (pid_t pid = library->is_launchers ? getppid() : 0; pid > 1; pid = parent_of(pid)) {
    if (find_near(pid, "../lib", library->soname, path)) {
      return open_file(library, path);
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
  void *handle = is_named ? open_file(library, named) : open_unnamed(library);
  if (handle) {
    return handle;
  }
  const char *reason = dlerror();
  // The loader starts with the bare name only if it found no such file.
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
