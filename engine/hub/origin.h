// The origin of a URL: "scheme://host:port", which holds no password and so may be shown.
#ifndef LT_HUB_ORIGIN_H
#define LT_HUB_ORIGIN_H

#include <stdbool.h>

enum { LT_HUB_ORIGIN_BYTES = 300 };

// False unless the URL is HTTP's or HTTPS's.
bool lt_hub_origin_of(const char *url, char origin[LT_HUB_ORIGIN_BYTES]);

bool lt_hub_origin_is_secure(const char *origin);

// Whether its host is this machine by its spelling alone, whatever a name server says.
bool lt_hub_origin_is_loopback(const char *origin);

#endif
