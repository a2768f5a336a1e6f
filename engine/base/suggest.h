// Finds the known names that a mistyped one may stand for. There may be none.
//
//     lt_suggester near = {.wrong = name};
//     for (...)
//         lt_suggest_consider(&near, known);
//     lt_fail(err, LT_INVALID_ARGUMENT, "unknown name %s%s", name, lt_suggest_text(&near));
#ifndef LT_BASE_SUGGEST_H
#define LT_BASE_SUGGEST_H

enum { LT_SUGGESTIONS = 3, LT_SUGGEST_BYTES = 96 };

typedef struct {
    const char *wrong;
    const char *best[LT_SUGGESTIONS]; // borrowed
    int distances[LT_SUGGESTIONS];
    char text[(LT_SUGGEST_BYTES + 2) * LT_SUGGESTIONS + 40];
} lt_suggester;

void lt_suggest_consider(lt_suggester *suggester, const char *known);
// "; the nearest known: a, b", or nothing. It lives in the suggester.
const char *lt_suggest_text(lt_suggester *suggester);

#endif
