// The progress of long work: a bar that is redrawn on a terminal, or a line now and then in a log.
//
//     lt_progress progress = {stderr, "prompts", total};
//     for (...)
//         lt_progress_update(&progress, done);
//     lt_progress_erase(&progress);
#ifndef LT_BASE_PROGRESS_H
#define LT_BASE_PROGRESS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    FILE *out;        // NULL to show nothing
    const char *unit; // what is counted, in the plural; NULL for bytes
    int64_t total;    // 0 if unknown
    int64_t previous; // done before this process began, and so left out of the rate
    const char *name; // of the work, or NULL

    int64_t done;
    double started, shown;
    int columns; // 0 unless `out` is a terminal
    bool on_screen;
} lt_progress;

// The first call starts the clock.
void lt_progress_update(lt_progress *progress, int64_t done);

// End with one of these. The first leaves a line with the last figures, and the second no bar.
void lt_progress_conclude(lt_progress *progress);
void lt_progress_erase(lt_progress *progress);

#endif
