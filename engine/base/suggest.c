#include "base/suggest.h"

#include "base/util.h"

#include <stdbool.h>
#include <stdio.h>
#include <string.h>

enum { TYPO = 4 };

// TYPO for each edit that turns `wrong` into `known`, except that a character left out costs
// one: "layers.0.mlp_output" is near "layers.0.mlp.mlp_output".
static int distance(const char *wrong, const char *known) {
    int wrong_length = (int)strnlen(wrong, LT_SUGGEST_BYTES), row[LT_SUGGEST_BYTES + 1];
    for (int i = 0; i <= wrong_length; i++)
        row[i] = TYPO * i;
    for (; *known; known++) {
        int diagonal = row[0]++;
        for (int i = 1; i <= wrong_length; i++) {
            int changed = diagonal + (wrong[i - 1] == *known ? 0 : TYPO);
            diagonal = row[i];
            row[i] = (int)lt_min(changed, lt_min(row[i] + 1, row[i - 1] + TYPO));
        }
    }
    return row[wrong_length];
}

// One typo for every three characters, and at most two; or else `wrong` is at least half of
// `known`, with the rest left out.
static bool is_near(const char *wrong, const char *known, int far) {
    int64_t length = (int64_t)strlen(wrong), left_out = (int64_t)strlen(known) - length;
    return far <= TYPO * lt_min(length / 3, 2) + 1 || (far == left_out && left_out <= length);
}

void lt_suggest_consider(lt_suggester *suggester, const char *known) {
    if (strnlen(known, LT_SUGGEST_BYTES) == LT_SUGGEST_BYTES)
        return;
    int far = distance(suggester->wrong, known);
    if (!is_near(suggester->wrong, known, far))
        return;
    for (int i = 0; known && i < LT_SUGGESTIONS; i++) {
        const char *held = suggester->best[i];
        int held_far = suggester->distances[i];
        if (held && strcmp(held, known) == 0)
            return;
        if (held && held_far <= far)
            continue;
        suggester->best[i] = known;
        suggester->distances[i] = far;
        known = held;
        far = held_far;
    }
}

const char *lt_suggest_text(lt_suggester *suggester) {
    size_t used = 0;
    suggester->text[0] = '\0';
    // A name that is a whole typo further than the best would only distract.
    for (int i = 0; i < LT_SUGGESTIONS && suggester->best[i] &&
                    suggester->distances[i] < suggester->distances[0] + TYPO;
         i++)
        used += (size_t)snprintf(suggester->text + used, sizeof suggester->text - used, "%s%s",
                                 i ? ", " : "; the nearest known: ", suggester->best[i]);
    return suggester->text;
}
