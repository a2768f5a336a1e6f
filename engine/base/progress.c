#include "base/progress.h"

#include "base/util.h"

#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { WIDEST_BAR = 30, FIGURES_BYTES = 160 };
static const double REDRAW_SECONDS = 0.1, LOG_SECONDS = 30;

static void write_figures(const lt_progress *progress, char *text) {
    const long long done = progress->done, total = progress->total;
    const double rate =
        (double)lt_max(done - progress->previous, 0) / (progress->shown - progress->started + 1e-3);
    char left[48] = "";
    if (total > done && rate > 0) {
        const long seconds = (long)((double)(total - done) / rate);
        snprintf(left, sizeof left, ", %ld:%02ld:%02ld left", seconds / 3600, seconds / 60 % 60,
                 seconds % 60);
    }
    if (!progress->unit)
        snprintf(text, FIGURES_BYTES, "%3lld%% of %.1f MB, %5.1f MB/s%s",
                 100 * done / lt_max(total, 1), (double)total / 1e6, rate / 1e6, left);
    else if (total > 0)
        snprintf(text, FIGURES_BYTES, "%lld/%lld %s, %.1f/s%s", done, total, progress->unit, rate,
                 left);
    else
        snprintf(text, FIGURES_BYTES, "%lld %s, %.1f/s", done, progress->unit, rate);
}

static void show(lt_progress *progress) {
    progress->shown = lt_now();
    char name[256] = "", bar[WIDEST_BAR + 4] = "", figures[FIGURES_BYTES], line[512];
    if (progress->name)
        snprintf(name, sizeof name, "  %s ", progress->name);
    write_figures(progress, figures);
    // A line that wrapped could not be redrawn, so the bar takes only the room that is left.
    const int room = progress->columns - (int)(strlen(name) + strlen(figures)) - 4;
    const int width = (int)lt_min(room, WIDEST_BAR);
    if (width > 0 && progress->total > 0) {
        snprintf(bar, sizeof bar, "[%*s] ", width, "");
        memset(bar + 1, '#', (size_t)lt_min(width, width * progress->done / progress->total));
    }
    snprintf(line, sizeof line, "%s%s%s", name, bar, figures);
    progress->on_screen = progress->columns > 0;
    if (progress->on_screen)
        fprintf(progress->out, "\r%.*s\033[K", progress->columns - 1, line);
    else
        fprintf(progress->out, "%s\n", line);
    fflush(progress->out);
}

static int terminal_columns(FILE *out) {
    struct winsize size;
    if (!isatty(fileno(out)))
        return 0;
    return ioctl(fileno(out), TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

void lt_progress_update(lt_progress *progress, int64_t done) {
    if (!progress->out)
        return;
    progress->done = done;
    if (progress->started == 0) {
        progress->started = progress->shown = lt_now();
        progress->columns = terminal_columns(progress->out);
    }
    if (lt_now() - progress->shown >= (progress->columns ? REDRAW_SECONDS : LOG_SECONDS))
        show(progress);
}

void lt_progress_conclude(lt_progress *progress) {
    if (progress->out)
        show(progress);
    if (progress->on_screen)
        fputc('\n', progress->out);
    progress->on_screen = false;
}

void lt_progress_erase(lt_progress *progress) {
    if (progress->on_screen)
        fputs("\r\033[K", progress->out);
    progress->on_screen = false;
}
