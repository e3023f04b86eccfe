// Reads a line of standard input while a job goes on. On a terminal it uses libedit, and otherwise
// it reads plainly. Whenever something else needs the screen, the line that is being typed is
// erased, and drawn again afterwards.
#include <errno.h>
#include <histedit.h>
#include <locale.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#include "base/clock.h"
#include "bind/interrupt.h"
#include "bind/link.h"

#define HISTORY_LINES 1000
#define READ_BYTES (16 * KIB)

enum { SETTINGS = 1 }; // the stack index of read_line's argument

enum line_state {
  TYPING,
  INPUT_ENDED,
  ABANDONED, // the callback `poll_events` has returned false
  RAISED,    // a callback or a signal handler has raised an error, which is on the stack
};

static struct {
  lua_State *L;
  EditLine *line; // made at first use
  History *history;
  FILE *screen;
  locale_t locale, scripts_locale;
  const char *prompt; // NULL unless editing
  enum line_state state;
  // The input that has been read, of which `taken` bytes have been used. All input that has arrived
  // is read at once, because the terminal would otherwise echo the rest of a pasted block.
  struct buffer typed;
  size_t taken;
} editor;

static int columns(void) {
  struct winsize size = {0};
  (void)ioctl(STDIN_FILENO, TIOCGWINSZ, &size);
  return size.ws_col ? size.ws_col : 80;
}

static void hide_line(void) {
  if (editor.prompt) {
    const LineInfoW *line = el_wline(editor.line);
    int width = wcswidth(line->buffer, (size_t)(line->cursor - line->buffer));
    int rows = ((int)strlen(editor.prompt) + (width > 0 ? width : 0)) / columns();
    if (rows > 0) {
      (void)fprintf(editor.screen, "\033[%dA", rows);
    }
    (void)fputs("\r\033[J", editor.screen);
    (void)fflush(editor.screen);
    uselocale(editor.scripts_locale);
  }
}

static void show_line(void) {
  if (editor.prompt) {
    uselocale(editor.locale);
    el_resize(editor.line);
    el_set(editor.line, EL_REFRESH);
  }
}

// Calls the function `name` of the settings with a text, and leaves its result or its error on the
// stack. Returns false after an error.
static bool call_back(const char *name, const char *text, size_t length) {
  lua_getfield(editor.L, SETTINGS, name);
  lua_pushlstring(editor.L, text, length);
  if (lua_pcall(editor.L, 1, 1, 0) != 0) {
    editor.state = RAISED;
  }
  return editor.state != RAISED;
}

// Runs pending signal handlers and the callback `poll_events`. A signal's handler may stop or end
// the process, so the terminal's original mode is restored while such a handler runs.
static void handle_events(void) {
  bool restores = editor.prompt && interrupt_is_pending();
  hide_line();
  if (restores) {
    el_set(editor.line, EL_PREP_TERM, 0);
  }
  if (!interrupt_handle(editor.L)) {
    editor.state = RAISED;
  } else if (call_back("poll_events", "", 0)) {
    editor.state = lua_toboolean(editor.L, -1) ? TYPING : ABANDONED;
    lua_pop(editor.L, 1);
  }
  if (restores) {
    el_set(editor.line, EL_PREP_TERM, 1);
  }
  show_line();
}

// Returns the next byte of input, or -1 once the state is no longer TYPING.
static int next_byte(void) {
  while (editor.state == TYPING && editor.taken == editor.typed.length) {
    editor.taken = 0;
    editor.typed.length = 0;
    lua_getfield(editor.L, SETTINGS, "link");
    struct pollfd sources[] = {{STDIN_FILENO, POLLIN, 0},
                               {bind_link_descriptor(editor.L, -1), POLLIN, 0}};
    lua_pop(editor.L, 1);
    if (interrupt_poll(sources, LENGTH(sources), CLOCK_NEVER) < 0 || sources[1].revents) {
      handle_events();
    }
    if (sources[0].revents && editor.state == TYPING) {
      ssize_t bytes = read(STDIN_FILENO, buffer_reserve(&editor.typed, READ_BYTES), READ_BYTES);
      if (bytes > 0) {
        editor.typed.length = (size_t)bytes;
      } else if (bytes == 0 || (errno != EINTR && errno != EAGAIN)) {
        editor.state = INPUT_ENDED;
      }
    }
  }
  return editor.state == TYPING ? (unsigned char)editor.typed.data[editor.taken++] : -1;
}

static int next_character(EditLine *line, wchar_t *character) {
  mbstate_t state = {0};
  for (int byte; (byte = next_byte()) >= 0;) {
    size_t result = mbrtowc(character, &(char){(char)byte}, 1, &state);
    if (result == (size_t)-1) {
      state = (mbstate_t){0};
    } else if (result != (size_t)-2) {
      return 1;
    }
  }
  return 0;
}

static bool is_pasted(void) {
  int line_ends = 0;
  for (size_t i = 0; i < editor.typed.length; i++) {
    line_ends += editor.typed.data[i] == '\r' || editor.typed.data[i] == '\n';
  }
  return line_ends > 1;
}

// Completes the text before the cursor. A tab that is pasted, or that has only spaces before it,
// inserts two spaces instead.
static unsigned char complete(EditLine *line, int key) {
  const LineInfo *text = el_line(line);
  size_t length = (size_t)(text->cursor - text->buffer);
  if (is_pasted() || strspn(text->buffer, " ") >= length) {
    el_insertstr(line, "  ");
    return CC_REFRESH;
  }
  char *before = memory_copy_text(text->buffer);
  hide_line();
  bool completed = call_back("complete", before, length);
  free(before);
  show_line();
  if (completed) {
    if (lua_objlen(editor.L, -1) > 0) {
      el_insertstr(line, lua_tostring(editor.L, -1));
    }
    lua_pop(editor.L, 1);
  }
  return CC_REFRESH;
}

static const char *give_prompt(EditLine *line) { return editor.prompt; }

// Switches this thread to a UTF-8 locale, whatever the environment says. The caller must switch
// back to editor.scripts_locale, so that the script keeps its own locale.
static void enter_locale(void) {
  if (!editor.locale) {
    editor.locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", 0);
    if (!editor.locale) {
      editor.locale = LC_GLOBAL_LOCALE;
    }
  }
  editor.scripts_locale = uselocale(editor.locale);
}

static void open_editor(lua_State *L) {
  if (editor.line) {
    return;
  }
  enter_locale();
  editor.screen = isatty(STDOUT_FILENO) ? stdout : stderr;
  editor.history = history_init();
  editor.line = editor.history ? el_init("distrun", stdin, editor.screen, stderr) : NULL;
  if (editor.line) {
    history(editor.history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    history(editor.history, &(HistEvent){0}, H_SETUNIQUE, 1);
    el_set(editor.line, EL_EDITOR, "emacs");
    el_set(editor.line, EL_HIST, history, editor.history);
    el_set(editor.line, EL_PROMPT, give_prompt);
    el_wset(editor.line, EL_GETCFN, next_character);
    el_set(editor.line, EL_ADDFN, "complete", "Complete a name", complete);
    static const char *const keys[][2] = {{"^I", "complete"},
                                          {"^R", "em-inc-search-prev"},
                                          {"^W", "ed-delete-prev-word"},
                                          {"\\e[3~", "ed-delete-next-char"},
                                          {"\\e[1~", "ed-move-to-beg"},
                                          {"\\e[4~", "ed-move-to-end"},
                                          {"\\e[1;5C", "em-next-word"},
                                          {"\\e[1;5D", "ed-prev-word"}};
    for (size_t i = 0; i < LENGTH(keys); i++) {
      el_set(editor.line, EL_BIND, keys[i][0], keys[i][1], NULL);
    }
    el_source(editor.line, NULL);
  }
  uselocale(editor.scripts_locale);
  if (!editor.line) {
    bind_raise(L, "cannot start the line editor");
  }
}

// read_edited and read_plain return whether they have read a line. They append the line to `line`,
// without its newline.
static bool read_edited(struct buffer *line) {
  int count = 0;
  enter_locale();
  el_resize(editor.line);
  const char *text = el_gets(editor.line, &count);
  bool has_line = text && count > 0 && editor.state == TYPING;
  if (has_line) {
    buffer_append(line, text, strcspn(text, "\n"));
  } else {
    (void)fputs(editor.state == ABANDONED ? "^C\n" : "\n", editor.screen);
    (void)fflush(editor.screen);
  }
  el_set(editor.line, EL_PREP_TERM, 0);
  uselocale(editor.scripts_locale);
  return has_line;
}

static bool read_plain(struct buffer *line) {
  for (int byte; (byte = next_byte()) >= 0 && byte != '\n';) {
    buffer_append(line, &(char){(char)byte}, 1);
  }
  return editor.state == TYPING || (editor.state == INPUT_ENDED && line->length > 0);
}

// read_line(settings) returns a line, or nil at the end of the input, or false if
// settings.poll_events has returned false.
static int read_line(lua_State *L) {
  luaL_checktype(L, SETTINGS, LUA_TTABLE);
  lua_getfield(L, SETTINGS, "prompt");
  if (lua_isstring(L, -1)) {
    open_editor(L);
  }
  editor.L = L;
  editor.prompt = lua_tostring(L, -1);
  editor.state = TYPING;
  struct buffer line = {0};
  bool has_line = editor.prompt ? read_edited(&line) : read_plain(&line);
  if (has_line) {
    lua_pushlstring(L, line.data ? line.data : "", line.length);
  } else if (editor.state != RAISED) {
    editor.taken = editor.typed.length;
    if (editor.state == ABANDONED) {
      lua_pushboolean(L, false);
    } else {
      lua_pushnil(L);
    }
  }
  buffer_free(&line);
  if (editor.state == RAISED) {
    return lua_error(L);
  }
  return 1;
}

static int add_history(lua_State *L) {
  const char *line = luaL_checkstring(L, 1);
  open_editor(L);
  enter_locale();
  history(editor.history, &(HistEvent){0}, H_ENTER, line);
  uselocale(editor.scripts_locale);
  return 0;
}

static int discard_input(lua_State *L) {
  editor.taken = editor.typed.length;
  return 0;
}

void bind_open_editor(lua_State *L) {
  luaL_register(L, NULL,
                (luaL_Reg[]){{"read_line", read_line},
                             {"add_history", add_history},
                             {"discard_input", discard_input},
                             {0}});
}
