#include "cli/formats/text.h"

#include "base/utf8.h"
#include "base/util.h"
#include "cli/formats/output.h"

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
    const char *name;
} signature;

static const signature BYTE_ORDER_MARKS[] = {
    {"\xff\xfe\0\0", 4, "UTF-32LE"}, {"\0\0\xfe\xff", 4, "UTF-32BE"}, {"\xff\xfe", 2, "UTF-16LE"},
    {"\xfe\xff", 2, "UTF-16BE"},     {"\xef\xbb\xbf", 3, "UTF-8"},
};

static const signature NOT_TEXT[] = {
    {"\xfd\x37zXZ", 5, "is compressed with xz; pipe it through xzcat"},
    {"\x28\xb5\x2f\xfd", 4, "is compressed with zstd; pipe it through zstdcat"},
    {"PK\x03\x04", 4, "is a zip archive or a workbook; unpack it, or save it as CSV"},
    {"PAR1\x15", 5, "is a Parquet file; export it as JSON Lines"},
    {"ARROW1\0", 7, "is an Arrow file; export it as JSON Lines"},
    {"\xff\xff\xff\xff", 4, "is an Arrow file; export it as JSON Lines, as with Dataset.to_json"},
};

static const char *match(const cli_text *text, const signature *signatures, int count) {
    for (int i = 0; i < count; i++)
        if (text->raw_bytes >= signatures[i].bytes &&
            memcmp(text->raw, signatures[i].start, signatures[i].bytes) == 0)
            return signatures[i].name;
    return NULL;
}

// Without a mark, UTF-16 shows by the zero half of each of its spaces and newlines.
static const char *guess_encoding(const cli_text *text) {
    size_t zeros[2] = {0};
    for (size_t i = 0; i < text->raw_bytes; i++)
        zeros[i % 2] += text->raw[i] == '\0';
    if (zeros[0] + zeros[1] < text->raw_bytes / 16 + 2)
        return "UTF-8";
    return zeros[1] > 2 * zeros[0] ? "UTF-16LE" : zeros[0] > 2 * zeros[1] ? "UTF-16BE" : "UTF-8";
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
    const char *instead = match(text, NOT_TEXT, LT_COUNT(NOT_TEXT));
    if (instead)
        return lt_fail(err, LT_INVALID_ARGUMENT, "%s %s", text->name, instead);
    const char *marked = match(text, BYTE_ORDER_MARKS, LT_COUNT(BYTE_ORDER_MARKS));
    text->encoding = marked ? marked : encoding ? encoding : guess_encoding(text);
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
    gzbuffer(text->file,
             CLI_TEXT_CHUNK / 4); // a larger one would wait on a pipe for more than we ask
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

// iconv lets through characters beyond Unicode's last.
static size_t valid_bytes(const char *decoded, size_t bytes) {
    size_t valid = 0;
    for (size_t length; valid < bytes &&
                        (length = lt_utf8_decode(decoded + valid, bytes - valid, &(uint32_t){0}));)
        valid += length;
    return valid;
}

// A bad byte is reported only when nothing is left before it, so that the line is its own.
static bool decode_more(cli_text *text) {
    text->next = text->decoded_bytes = 0;
    while (text->decoded_bytes == 0 && !text->bad_byte) {
        read_raw(text);
        if (text->raw_bytes == 0 || text->failure.code != LT_OK)
            return false;
        char *in = text->raw, *out = text->decoded;
        size_t room = sizeof text->decoded;
        iconv(text->converter, &in, &text->raw_bytes, &out, &room);
        text->decoded_bytes = valid_bytes(text->decoded, (size_t)(out - text->decoded));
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
    static const char MARK[] = "\xef\xbb\xbf";
    while (text->failure.code == LT_OK && (text->next < text->decoded_bytes || decode_more(text))) {
        const char *next = text->decoded + text->next;
        // A mark can start any line of files that were joined with cat.
        if (text->at_line_start && text->decoded_bytes - text->next >= strlen(MARK) &&
            memcmp(next, MARK, strlen(MARK)) == 0) {
            text->next += strlen(MARK);
        } else if (*next == '\n' && text->after_return) {
            text->after_return = false;
            text->next++;
        } else if (*next == '\0') {
            lt_error_set(&text->failure, LT_INVALID_ARGUMENT,
                         "%s line %lld: there is a NUL, which text does not hold; save the file "
                         "as UTF-8 text",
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
