#include "cli/show/amounts.h"

#include "base/util.h"
#include "cli/memory.h"

const char *cli_size_text(double bytes) {
    static const char *const UNITS[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    int unit = 0;
    for (; bytes >= 1024 && unit + 1 < LT_COUNT(UNITS); unit++)
        bytes /= 1024;
    return CLI_FORMAT("%.*f %s", unit > 0, bytes, UNITS[unit]);
}

const char *cli_counted(int64_t count, const char *noun) {
    return CLI_FORMAT("%lld %s%s", (long long)count, noun, count == 1 ? "" : "s");
}
