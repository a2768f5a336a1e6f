#include "cli/show/terminal.h"

#include "base/util.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { USUAL_WIDTH = 120, NARROWEST = 40 };

static bool color;

void cli_terminal_setup(const char *wanted) {
    setlocale(LC_CTYPE, "C.UTF-8"); // for wcwidth
    const char *no_color = getenv("NO_COLOR"), *term = getenv("TERM");
    color = strcmp(wanted, "always") == 0 ||
            (strcmp(wanted, "auto") == 0 && isatty(STDOUT_FILENO) && !(no_color && *no_color) &&
             !(term && strcmp(term, "dumb") == 0));
}

bool cli_color(void) {
    return color;
}

int cli_terminal_width(void) {
    struct winsize size = {0};
    const char *columns = getenv("COLUMNS");
    long width = columns ? strtol(columns, NULL, 10) : 0;
    if (width <= 0 && ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0)
        width = size.ws_col;
    return width > 0 ? (int)lt_max(NARROWEST, lt_min(width, 1000)) : USUAL_WIDTH;
}
