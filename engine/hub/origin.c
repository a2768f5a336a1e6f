#include "hub/origin.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

bool lt_hub_origin_of(const char *url, char origin[LT_HUB_ORIGIN_BYTES]) {
    char *scheme = NULL, *host = NULL, *port = NULL;
    CURLU *parts = curl_url();
    bool valid =
        parts && !curl_url_set(parts, CURLUPART_URL, url, 0) &&
        !curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) &&
        (!strcmp(scheme, "http") || !strcmp(scheme, "https")) &&
        !curl_url_get(parts, CURLUPART_HOST, &host, 0) &&
        curl_url_get(parts, CURLUPART_PORT, &port, CURLU_NO_DEFAULT_PORT) != CURLUE_OUT_OF_MEMORY &&
        snprintf(origin, LT_HUB_ORIGIN_BYTES, "%s://%s%s%s", scheme, host, port ? ":" : "",
                 port ? port : "") < LT_HUB_ORIGIN_BYTES;
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return valid;
}

bool lt_hub_origin_is_secure(const char *origin) {
    return strncmp(origin, "https:", 6) == 0;
}

bool lt_hub_origin_is_loopback(const char *origin) {
    const char *start = strstr(origin, "://") + 3;
    const bool is_ipv6 = *start == '[';
    start += is_ipv6;
    char host[LT_HUB_ORIGIN_BYTES];
    snprintf(host, sizeof host, "%.*s", (int)strcspn(start, is_ipv6 ? "]" : ":"), start);
    struct in_addr ipv4;
    struct in6_addr ipv6;
    if (is_ipv6)
        return inet_pton(AF_INET6, host, &ipv6) == 1 && IN6_IS_ADDR_LOOPBACK(&ipv6);
    if (inet_pton(AF_INET, host, &ipv4) == 1)
        return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return strcasecmp(host, "localhost") == 0; // libcurl resolves this one itself.
}
