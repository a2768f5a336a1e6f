#include "wire/model_name.h"

#include <string.h>

enum { SHORTEST_COMMIT = 7 };

bool lt_model_answers_to(const char *served, const char *commit, const char *name) {
    if (!*name || strcmp(name, served) == 0)
        return true;
    size_t stem = strcspn(served, "@");
    if (!*commit || strncmp(name, served, stem) != 0)
        return false;
    const char *rest = name + stem;
    if (*rest != '@')
        return !*rest;
    const char *start = rest + 1;
    return strlen(start) >= SHORTEST_COMMIT && strstr(commit, start) == commit;
}
