// A heat map as SVG, alone or in a page that needs nothing else.
#include "base/util.h"
#include "cli/show/columns.h"
#include "cli/show/escape.h"
#include "cli/show/picture.h"

#include <math.h>
#include <string.h>

// Sizes in pixels. The font has a fixed width, so text can be measured without loading it.
enum { MARGIN = 20, LINE = 18, CHARACTER = 7, GAP = 24, LEGEND_WIDTH = 220, WIDEST_SHEET = 1500 };
enum { LONGEST_LABEL = 14, LONGEST_NOTE = 130, SMALLEST_LABELLED = 11, MOST_CELLS = 1 << 20 };

static const char STYLE[] =
    "text{font:11.5px ui-monospace,Menlo,Consolas,'DejaVu Sans Mono',monospace;fill:#1a1a1a;"
    "pointer-events:none;white-space:pre}"
    ".title{font:600 16px system-ui,sans-serif}.name{font-weight:bold}.faint{fill:#666}"
    ".middle{text-anchor:middle}.end{text-anchor:end}.light{fill:#fff}.small{font-size:10px}"
    ".cells rect:hover{stroke:#000;stroke-width:1.5}";

static const char PAGE_END[] =
    "<div id=\"tip\" style=\"position:fixed;display:none;pointer-events:none;white-space:pre;"
    "background:#1a1a1a;color:#fff;padding:6px 8px;border-radius:4px;font:12px monospace\"></div>\n"
    "<script>\n"
    "const tip = document.getElementById('tip');\n"
    "addEventListener('pointermove', event => {\n"
    "  const text = event.target.dataset && event.target.dataset.tip;\n"
    "  tip.style.display = text ? 'block' : 'none';\n"
    "  tip.textContent = text || '';\n"
    "  const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20);\n"
    "  const top = Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 20);\n"
    "  tip.style.left = left + 'px';\n"
    "  tip.style.top = top + 'px';\n"
    "});\n"
    "</script>\n</body></html>\n";

typedef struct {
    FILE *file;
    bool as_page;
    const cli_picture *picture;
    const cli_axis *rows, *columns;
    const char **row_tips, **column_tips; // as markup
    cli_scale scale;
    int cell_width, cell_height;
    int label_step; // small cells share a label
    int left, top;  // of the cells within a panel
    int panel_width, panel_height, abreast;
    int heading_height, width, height;
} sheet;

// Turns text that is already escaped for a terminal into the content of an element or an attribute.
static const char *markup(const char *text) {
    cli_buffer out = {0};
    for (; *text; text++)
        cli_buffer_format(&out, strchr("<>&\"'", *text) ? "&#%d;" : "%c", *text);
    return cli_buffer_keep(&out);
}

static const char *shortened(const char *text, int width) {
    return cli_text_width(text) > width ? cli_fitted(text, width, false) : text;
}

static void put_text(const sheet *on, int x, int y, const char *classes, const char *text) {
    fprintf(on->file, "<text x=\"%d\" y=\"%d\" class=\"%s\">%s</text>\n", x, y, classes,
            markup(text));
}

static const char *label(const sheet *on, const cli_axis *axis, int index) {
    if (axis->tokens && on->label_step == 1)
        return shortened(cli_axis_token(axis, index), LONGEST_LABEL);
    return CLI_FORMAT("%d", axis->numbers.items[index]);
}

static int widest_label(const sheet *on, const cli_axis *axis) {
    int64_t widest = 0;
    for (int i = 0; i < axis->numbers.count; i++)
        widest = lt_max(widest, cli_text_width(label(on, axis, i)));
    return (int)widest * CHARACTER;
}

static const char **tips(const cli_axis *axis) {
    const char **list = CLI_MAKE(const char *, axis->numbers.count);
    for (int i = 0; i < axis->numbers.count; i++) {
        int number = axis->numbers.items[i];
        const char *token = axis->tokens ? cli_escaped(axis->tokens[number], CLI_AS_QUOTED) : "";
        list[i] = markup(CLI_FORMAT("%s %d%s%s", axis->title, number, *token ? " " : "", token));
    }
    return list;
}

static bool turns_labels(const sheet *on) {
    return widest_label(on, on->columns) > on->cell_width - 2;
}

static const char *note(const cli_picture *picture, int index) {
    return shortened(cli_escaped(picture->notes.items[index], CLI_AS_LINE), LONGEST_NOTE);
}

static const char *full_title(const cli_picture *picture) {
    return cli_escaped(CLI_FORMAT("%s, %s", picture->title, picture->model), CLI_AS_LINE);
}

static void lay_out(sheet *on) {
    const cli_picture *picture = on->picture;
    int columns = on->columns->numbers.count, panels = cli_picture_panels(picture);
    int square = (int)lt_max(2, lt_min(panels > 4 ? 14 : 22, 900 / columns));
    on->cell_width = picture->kind == CLI_CELLS_TOKENS   ? 84
                     : picture->kind == CLI_CELLS_SIGNED ? 48
                                                         : square;
    on->cell_height = picture->kind == CLI_CELLS_TOKENS   ? 32
                      : picture->kind == CLI_CELLS_SIGNED ? 26
                                                          : square;
    on->label_step = on->cell_height < SMALLEST_LABELLED ? 10 : 1;
    on->left = LINE + widest_label(on, on->rows) + 8;
    on->top = LINE + (turns_labels(on) ? widest_label(on, on->columns) + 8 : LINE);
    on->panel_width = on->left + (int)lt_max(columns * on->cell_width, 18 * CHARACTER) + GAP;
    on->panel_height = on->top + on->rows->numbers.count * on->cell_height + GAP;
    on->abreast = (int)lt_max(1, lt_min(panels, WIDEST_SHEET / on->panel_width));
    // Keep each block's heads in whole rows of panels.
    int heads = picture->rank > 2 ? picture->axes[1].numbers.count : 1;
    for (int fewer = on->abreast; heads > 1 && fewer > 1 && 2 * fewer > on->abreast; fewer--)
        if (heads % fewer == 0 || fewer % heads == 0) {
            on->abreast = fewer;
            break;
        }

    int64_t widest = lt_max(on->abreast * on->panel_width - GAP, LEGEND_WIDTH);
    widest = lt_max(widest, 10 * (int64_t)cli_text_width(full_title(picture)));
    widest = lt_max(widest, CHARACTER * (int64_t)cli_text_width(picture->quantity));
    for (int i = 0; i < picture->notes.count; i++)
        widest = lt_max(widest, CHARACTER * (int64_t)cli_text_width(note(picture, i)));
    on->width = (int)widest + 2 * MARGIN;
    on->heading_height = MARGIN + (picture->notes.count + 2) * LINE;
    on->height = on->heading_height + (int)lt_div_up(panels, on->abreast) * on->panel_height +
                 3 * LINE + MARGIN;
}

static void draw_cell(const sheet *on, int panel, int row, int column) {
    const cli_picture *picture = on->picture;
    int64_t index = cli_cell_index(picture, panel, row, column);
    if (index < 0)
        return;
    double value = picture->values[index];
    cli_rgb color = cli_scale_color(on->scale, value);
    int x = column * on->cell_width, y = row * on->cell_height, seam = on->label_step == 1;
    const char *token = picture->tokens ? picture->tokens[index] : NULL;
    fprintf(on->file,
            "<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"%d\" fill=\"#%02x%02x%02x\"%s%s&#10;%s"
            "&#10;%s%s%.4g%s\n",
            x, y, on->cell_width - seam, on->cell_height - seam, color.red, color.green, color.blue,
            on->as_page ? " data-tip=\"" : "><title>", on->row_tips[row], on->column_tips[column],
            token ? markup(cli_escaped(token, CLI_AS_QUOTED)) : "", token ? " " : "", value,
            on->as_page ? "\"/>" : "</title></rect>");

    x += on->cell_width / 2;
    bool dark = cli_is_dark(color);
    if (token) {
        put_text(on, x, y + 13, dark ? "middle light" : "middle",
                 shortened(cli_escaped(token, CLI_AS_TOKEN), on->cell_width / CHARACTER - 1));
        put_text(on, x, y + 26, dark ? "middle small light" : "middle small",
                 CLI_FORMAT("%.*f%%", value < 0.095, 100 * value));
    } else if (picture->kind == CLI_CELLS_SIGNED) {
        bool faint = fabs(value - picture->centre) < 0.05 * (on->scale.high - picture->centre);
        put_text(on, x, y + 17,
                 dark    ? "middle light"
                 : faint ? "middle faint"
                         : "middle",
                 fabs(value) < 0.005 ? "0"
                                     : CLI_FORMAT(fabs(value) < 100 ? "%.2f" : "%.0f", value));
    }
}

static void draw_labels(const sheet *on, int panel) {
    int rows = on->rows->numbers.count, columns = on->columns->numbers.count;
    const char *title = cli_panel_title(on->picture, panel);
    put_text(on, 0, 12 - on->top, *title ? "name" : "faint", *title ? title : on->columns->title);
    fprintf(on->file,
            "<text transform=\"translate(%d %d) rotate(-90)\" class=\"middle faint\">%s</text>\n",
            10 - on->left, rows * on->cell_height / 2, on->rows->title);
    for (int row = 0; row < rows; row += on->label_step)
        put_text(on, -6, row * on->cell_height + on->cell_height / 2 + 4, "end",
                 label(on, on->rows, row));
    bool turned = turns_labels(on);
    for (int column = 0; column < columns; column += on->label_step) {
        int x = column * on->cell_width + on->cell_width / 2;
        if (turned)
            fprintf(on->file, "<text transform=\"translate(%d -5) rotate(-90)\">%s</text>\n", x + 4,
                    markup(label(on, on->columns, column)));
        else
            put_text(on, x, -6, "middle", label(on, on->columns, column));
    }
}

static void draw_panel(const sheet *on, int panel) {
    fprintf(on->file, "<g class=\"cells\" transform=\"translate(%d %d)\">\n",
            MARGIN + panel % on->abreast * on->panel_width + on->left,
            on->heading_height + panel / on->abreast * on->panel_height + on->top);
    draw_labels(on, panel);
    for (int row = 0; row < on->rows->numbers.count; row++)
        for (int column = 0; column < on->columns->numbers.count; column++)
            draw_cell(on, panel, row, column);
    fputs("</g>\n", on->file);
}

static void draw_legend(const sheet *on) {
    enum { STOPS = 12 };
    int y = on->height - MARGIN - 2 * LINE;
    fputs("<linearGradient id=\"scale\">", on->file);
    for (int stop = 0; stop <= STOPS; stop++) {
        double share = (double)stop / STOPS;
        cli_rgb color =
            cli_scale_color(on->scale, on->scale.low + share * (on->scale.high - on->scale.low));
        fprintf(on->file, "<stop offset=\"%.4f\" stop-color=\"#%02x%02x%02x\"/>", share, color.red,
                color.green, color.blue);
    }
    fprintf(on->file,
            "</linearGradient>\n<rect x=\"%d\" y=\"%d\" width=\"%d\" height=\"10\" "
            "fill=\"url(#scale)\" stroke=\"#ccc\"/>\n",
            MARGIN, y, LEGEND_WIDTH);
    put_text(on, MARGIN, y - 7, "", cli_escaped(on->picture->quantity, CLI_AS_LINE));
    put_text(on, MARGIN, y + 24, "faint", CLI_FORMAT("%.3g", on->scale.low));
    put_text(on, MARGIN + LEGEND_WIDTH / 2, y + 24, "middle faint",
             CLI_FORMAT("%.3g", (on->scale.low + on->scale.high) / 2));
    put_text(on, MARGIN + LEGEND_WIDTH, y + 24, "end faint", CLI_FORMAT("%.3g", on->scale.high));
}

lt_code cli_draw_svg(FILE *file, const cli_picture *picture, bool as_page, lt_error *err) {
    if (cli_picture_cells(picture) > MOST_CELLS)
        return lt_fail(err, LT_INVALID_ARGUMENT,
                       "%lld cells are more than a browser can show; choose fewer with --layers, "
                       "--heads or --positions, or write the numbers to a .npy file",
                       (long long)cli_picture_cells(picture));
    sheet on = {file, as_page, picture, cli_picture_rows(picture), cli_picture_columns(picture)};
    on.row_tips = tips(on.rows);
    on.column_tips = tips(on.columns);
    on.scale = cli_picture_scale(picture);
    lay_out(&on);

    const char *title = markup(full_title(picture));
    if (as_page)
        fprintf(file,
                "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">"
                "<title>%s</title></head>\n<body style=\"margin:0\">\n",
                title);
    fprintf(file,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
            "viewBox=\"0 0 %d %d\" role=\"img\" aria-label=\"%s\">\n<style>%s</style>\n"
            "<rect width=\"100%%\" height=\"100%%\" fill=\"#fff\"/>\n",
            on.width, on.height, on.width, on.height, title, STYLE);
    fprintf(file, "<metadata>fingerprint %s</metadata>\n",
            markup(cli_escaped(picture->fingerprint, CLI_AS_LINE)));
    put_text(&on, MARGIN, MARGIN + 12, "title", full_title(picture));
    for (int i = 0; i < picture->notes.count; i++)
        put_text(&on, MARGIN, MARGIN + 14 + (i + 1) * LINE, "faint", note(picture, i));
    for (int panel = 0; panel < cli_picture_panels(picture); panel++)
        draw_panel(&on, panel);
    draw_legend(&on);
    fprintf(file, "</svg>\n%s", as_page ? PAGE_END : "");
    return LT_OK;
}
