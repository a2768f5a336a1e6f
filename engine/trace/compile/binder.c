#include "trace/compile/binder.h"

#include <stdarg.h>
#include <stdio.h>

void lt_bind_complain(lt_binder *b, int at, const char *format, ...) {
    char text[LT_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    lt_error_set(b->err, LT_INVALID_ARGUMENT, "%s", text);
    lt_error_locate(b->err, b->frame->source, (int)strnlen(b->frame->source, (size_t)at));
}
