// Such a terminal is nobody's controlling terminal, so it sends no signals.
#include "supervisor/pseudo_terminal.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

bool pseudo_terminal_open(int ends[2]) {
  const int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
  char path[64];
  ends[0] = posix_openpt(flags);
  if (ends[0] < 0) {
    return false;
  }
  bool is_named = unlockpt(ends[0]) == 0 && ptsname_r(ends[0], path, sizeof path) == 0;
  ends[1] = is_named ? open(path, flags) : -1;
  if (ends[1] < 0) {
    close(ends[0]);
    return false;
  }
  struct termios modes;
  if (tcgetattr(ends[1], &modes) == 0) {
    modes.c_oflag &= ~(tcflag_t)OPOST; // The user's terminal turns line feeds into CRLF itself.
    (void)tcsetattr(ends[1], TCSANOW, &modes);
  }
  return true;
}

void pseudo_terminal_resize(int descriptor, int rows, int columns) {
  struct winsize size = {.ws_row = (unsigned short)rows, .ws_col = (unsigned short)columns};
  (void)ioctl(descriptor, TIOCSWINSZ, &size);
}
