#include "cli/formats/text.h"

#include "base/utf8.h"
#include "base/util.h"
#include "cli/formats/output.h"
#include "files/file.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

typedef struct {
    const char *start;
    size_t bytes;
    const char *remedy;
} signature;

static const signature NOT_TEXT[] = {
    {"\xfd\x37zXZ", 5, "is compressed with xz; pipe it through xzcat"},
    {"\x28\xb5\x2f\xfd", 4, "is compressed with zstd; pipe it through zstdcat"},
    {"PK\x03\x04", 4, "is a zip archive or a workbook; unpack it, or save it as CSV"},
    {"PAR1\x15", 5, "is a Parquet file; export it as JSON Lines"},
    {"ARROW1\0", 7, "is an Arrow file; export it as JSON Lines"},
    {"\xff\xff\xff\xff", 4, "is an Arrow file; export it as JSON Lines, as with Dataset.to_json"},
};

// What to say of a file that is not text, or NULL.
static const char *why_not_text(const cli_text *text) {
    for (int i = 0; i < LT_COUNT(NOT_TEXT); i++)
        if (text->raw_bytes >= NOT_TEXT[i].bytes &&
            memcmp(text->raw, NOT_TEXT[i].start, NOT_TEXT[i].bytes) == 0)
            return NOT_TEXT[i].remedy;
    return NULL;
}

static void read_raw(cli_text *text) {
    int got = gzread(text->file, text->raw + text->raw_bytes,
                     (unsigned)(sizeof text->raw - text->raw_bytes));
    text->raw_bytes += (size_t)lt_max(got, 0);
    int fault;
    gzerror(text->file, &fault);
    if (fault != Z_OK)
        lt_error_set(&text->failure, LT_INVALID_ARGUMENT, "cannot read %s: %s", text->name,
                     fault == Z_ERRNO ? strerror(errno) : "its gzip data is damaged or cut short");
}

static lt_code start_decoding(cli_text *text, const char *encoding, lt_error *err) {
    read_raw(text);
    if (text->failure.code != LT_OK)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s", text->failure.message);
    const char *instead = why_not_text(text);
    if (instead)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s %s", text->name, instead);
    size_t mark;
    const char *marked = lt_marked_encoding(text->raw, text->raw_bytes, &mark);
    text->raw_bytes -= mark;
    memmove(text->raw, text->raw + mark, text->raw_bytes);
    text->encoding = marked ? marked : encoding ? encoding : "UTF-8";
    text->converter = iconv_open("UTF-8", text->encoding);
    if ((intptr_t)text->converter == -1)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "there is no encoding '%s'; 'iconv --list' names them all", text->encoding);
    return LT_OK;
}

lt_code cli_text_open(const char *path, const char *encoding, cli_text *text, lt_error *err) {
    bool is_standard = strcmp(path, "-") == 0;
    *text = (cli_text){.name = is_standard ? "standard input" : path,
                       .line = 1,
                       .file = is_standard ? gzdopen(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "rb")
                                           : gzopen(path, "rbe"),
                       .at_line_start = true};
    if (!text->file)
        return lt_fail(err, LT_INVALID_ARGUMENT, "cannot read %s: %s", text->name, strerror(errno));
    // With a larger buffer, zlib would wait on a pipe for more bytes than we ask for.
    gzbuffer(text->file, CLI_TEXT_CHUNK / 4);
    cli_note_input(is_standard ? "/dev/stdin" : path);
    lt_code code = start_decoding(text, encoding, err);
    if (code != LT_OK)
        gzclose(text->file);
    return code;
}

void cli_text_close(cli_text *text) {
    iconv_close(text->converter);
    gzclose(text->file);
}

// A bad byte is reported only once all before it has been read, so that the message has its line.
static bool decode_more(cli_text *text) {
    text->next = text->decoded_bytes = 0;
    while (text->decoded_bytes == 0 && !text->bad_byte) {
        read_raw(text);
        if (text->raw_bytes == 0 || text->failure.code != LT_OK)
            return false;
        char *in = text->raw, *out = text->decoded;
        size_t room = sizeof text->decoded;
        iconv(text->converter, &in, &text->raw_bytes, &out, &room);
        // iconv lets through characters beyond the last of Unicode.
        text->decoded_bytes = lt_utf8_valid_bytes(text->decoded, (size_t)(out - text->decoded));
        if (text->decoded + text->decoded_bytes < out)
            text->bad_byte = text->decoded + text->decoded_bytes;
        else if (in == text->raw && text->decoded_bytes == 0)
            text->bad_byte = in;
        memmove(text->raw, in, text->raw_bytes);
    }
    if (text->decoded_bytes == 0)
        lt_error_set(&text->failure, LT_INVALID_ARGUMENT,
                     "%s line %lld: the byte 0x%02x is not valid %s; save the file as UTF-8, or "
                     "name its encoding, as in --encoding cp1252",
                     text->name, (long long)text->line, (unsigned char)*text->bad_byte,
                     text->encoding);
    return text->decoded_bytes > 0;
}

int cli_text_peek(cli_text *text) {
    while (text->failure.code == LT_OK && (text->next < text->decoded_bytes || decode_more(text))) {
        const char *next = text->decoded + text->next;
        if (text->at_line_start &&
            lt_marked_encoding(next, text->decoded_bytes - text->next, &(size_t){0})) {
            lt_error_set(&text->failure, LT_INVALID_ARGUMENT,
                         "%s line %lld: there is a byte-order mark, as where files were joined; "
                         "remove it",
                         text->name, (long long)text->line);
        } else if (*next == '\n' && text->after_return) {
            text->after_return = false;
            text->next++;
        } else if (*next == '\0') {
            lt_error_set(&text->failure, LT_INVALID_ARGUMENT,
                         "%s line %lld: there is a NUL, which text does not hold; save the file "
                         "as UTF-8, or name its encoding, as in --encoding utf-16le",
                         text->name, (long long)text->line);
        } else {
            return *next == '\r' ? '\n' : (unsigned char)*next;
        }
    }
    return EOF;
}

int cli_text_next(cli_text *text) {
    int byte = cli_text_peek(text);
    if (byte != EOF) {
        text->after_return = text->decoded[text->next++] == '\r';
        text->at_line_start = byte == '\n';
        text->line += byte == '\n';
    }
    return byte;
}

lt_code cli_text_read_all(const char *path, const char **contents, lt_error *err) {
    cli_text *text = CLI_MAKE(cli_text, 1);
    LT_TRY(cli_text_open(path, NULL, text, err));
    cli_buffer buffer = {0};
    for (int byte; buffer.bytes < CLI_LONGEST_TEXT && (byte = cli_text_next(text)) != EOF;)
        cli_buffer_add(&buffer, &(char){(char)byte}, 1);
    if (buffer.bytes == CLI_LONGEST_TEXT)
        lt_error_set(&text->failure, LT_INVALID_ARGUMENT, "%s is longer than %d MiB", text->name,
                     CLI_LONGEST_TEXT >> 20);
    cli_text_close(text);
    *contents = cli_buffer_keep(&buffer);
    if (text->failure.code != LT_OK)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s", text->failure.message);
    return LT_OK;
}

char *cli_trimmed(const char *text, size_t bytes) {
    for (; bytes > 0 && isspace((unsigned char)*text); bytes--)
        text++;
    while (bytes > 0 && isspace((unsigned char)text[bytes - 1]))
        bytes--;
    return cli_substring(text, bytes);
}

bool cli_has_extension(const char *path, const char *extension) {
    size_t length = strlen(path);
    return length >= strlen(extension) &&
           strcasecmp(path + length - strlen(extension), extension) == 0;
}
