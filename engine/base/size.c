#include "base/size.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

bool lt_parse_size(const char *text, int bytes_in_kb, int64_t *number) {
    static const char prefixes[] = "kmgt";
    size_t digits = strspn(text, "0123456789.");
    char *end;
    long double value = strtold(text, &end);
    if (!digits || end != text + digits)
        return false;
    end += *end == ' ';
    const char *prefix = *end ? strchr(prefixes, tolower((unsigned char)*end)) : NULL;
    if (prefix) {
        const int step = strcasecmp(++end, "b") == 0 ? bytes_in_kb : 1024;
        for (const char *at = prefixes; at <= prefix; at++)
            value *= step;
        value = roundl(value);
        end += tolower((unsigned char)*end) == 'i';
    }
    end += tolower((unsigned char)*end) == 'b';
    if (*end || value != floorl(value) || value >= 0x1p63L)
        return false;
    *number = (int64_t)value;
    return true;
}
