// A heat map in the terminal. Every cell shows its number, so it can be read without colour too.
#include "base/util.h"
#include "cli/show/columns.h"
#include "cli/show/escape.h"
#include "cli/show/picture.h"
#include "cli/show/terminal.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { TOKEN_WIDTH = 9, ROW_TOKEN_WIDTH = 12, PANEL_GAP = 3, MOST_PANELS = 24, LEGEND_STEPS = 16 };

typedef struct {
    const cli_picture *picture;
    const cli_axis *rows, *columns;
    cli_scale scale;
    int label_width, cell_width;
    int decimals; // of a signed number
    // The part being drawn:
    int first_panel, end_panel, first_column, end_column;
} canvas;

// The nearest level of the 6 x 6 x 6 cube among the 256 colours.
static int cube_level(int channel) {
    return channel < 48 ? 0 : channel < 115 ? 1 : (channel - 35) / 40;
}

static void paint(cli_rgb color, const char *text) {
    if (!cli_color()) {
        fputs(text, stdout);
        return;
    }
    const char *depth = getenv("COLORTERM");
    if (depth && (strcmp(depth, "truecolor") == 0 || strcmp(depth, "24bit") == 0))
        printf("\033[48;2;%d;%d;%dm", color.red, color.green, color.blue);
    else
        printf("\033[48;5;%dm", 16 + 36 * cube_level(color.red) + 6 * cube_level(color.green) +
                                    cube_level(color.blue));
    printf("\033[38;5;%dm%s%s", cli_is_dark(color) ? 231 : 16, text, CLI_PLAIN);
}

static void draw_cell(const canvas *on, int panel, int row, int column) {
    const cli_picture *picture = on->picture;
    int64_t index = cli_cell_index(picture, panel, row, column);
    if (index < 0) {
        printf("%*s", on->cell_width, "");
        return;
    }
    double value = picture->values[index];
    char text[256];
    if (picture->kind == CLI_CELLS_TOKENS)
        snprintf(text, sizeof text, " %s%3.0f%% ",
                 cli_fitted(cli_escaped(picture->tokens[index], CLI_AS_TOKEN), TOKEN_WIDTH, false),
                 100 * value);
    else if (picture->kind == CLI_CELLS_PATTERN && value >= 0 && value < 0.005)
        snprintf(text, sizeof text, "%*s", on->cell_width, ".");
    else if (picture->kind == CLI_CELLS_PATTERN)
        snprintf(text, sizeof text, "%*.0f", on->cell_width, 100 * value);
    else
        snprintf(text, sizeof text, "%*.*f ", on->cell_width - 1, on->decimals,
                 fabs(value) < 0.5 * pow(10, -on->decimals) ? 0 : value);
    paint(cli_scale_color(on->scale, value), text);
}

static const char *row_label(const canvas *on, int row) {
    int number = on->rows->numbers.items[row];
    if (!on->rows->tokens)
        return CLI_FORMAT("%d", number);
    return CLI_FORMAT("%s %3d", cli_fitted(cli_axis_token(on->rows, row), ROW_TOKEN_WIDTH, true),
                      number);
}

static void draw_heading(const canvas *on, const char *corner, bool tokens) {
    cli_cell_kind kind = on->picture->kind;
    printf("%s%s ", CLI_BOLD, cli_fitted(corner, on->label_width, true));
    for (int panel = on->first_panel; panel < on->end_panel; panel++) {
        printf("%*s", panel > on->first_panel ? PANEL_GAP : 0, "");
        for (int column = on->first_column; column < on->end_column; column++) {
            const char *label = tokens ? cli_axis_token(on->columns, column)
                                       : CLI_FORMAT("%d", on->columns->numbers.items[column]);
            printf(kind == CLI_CELLS_SIGNED ? "%s " : " %s",
                   cli_fitted(label, on->cell_width - 1, kind != CLI_CELLS_TOKENS));
        }
    }
    printf("%s\n", CLI_PLAIN);
}

static void draw_part(const canvas *on) {
    int width = (on->end_column - on->first_column) * on->cell_width + PANEL_GAP;
    putchar('\n');
    if (on->picture->rank > 2) {
        printf("%*s%s", on->label_width + 2, "", CLI_BOLD);
        for (int panel = on->first_panel; panel < on->end_panel; panel++)
            printf("%-*s", panel + 1 < on->end_panel ? width : 0,
                   cli_panel_title(on->picture, panel));
        printf("%s\n", CLI_PLAIN);
    }
    bool shows_tokens = on->columns->tokens && on->picture->kind != CLI_CELLS_PATTERN;
    draw_heading(on, on->columns->title, false);
    if (shows_tokens)
        draw_heading(on, "", true);
    for (int row = 0; row < on->rows->numbers.count; row++) {
        if (cli_cell_index(on->picture, on->first_panel, row, on->first_column) < 0)
            continue;
        const char *label = row_label(on, row);
        if (!on->rows->tokens)
            label = CLI_FORMAT("%s %2s", on->rows->title, label);
        printf("%s ", cli_fitted(label, on->label_width, true));
        for (int panel = on->first_panel; panel < on->end_panel; panel++) {
            printf("%*s", panel > on->first_panel ? PANEL_GAP : 0, "");
            for (int column = on->first_column; column < on->end_column; column++)
                draw_cell(on, panel, row, column);
        }
        putchar('\n');
    }
}

static void draw_legend(const canvas *on) {
    bool percent = on->picture->kind != CLI_CELLS_SIGNED;
    printf("\n%s%s", cli_escaped(on->picture->quantity, CLI_AS_LINE),
           percent ? ", in percent" : "");
    if (cli_color()) {
        printf(":  %.3g ", on->scale.low);
        for (int step = 0; step <= LEGEND_STEPS; step++) {
            double value = on->scale.low + (on->scale.high - on->scale.low) * step / LEGEND_STEPS;
            paint(cli_scale_color(on->scale, value), " ");
        }
        printf(" %.3g", percent ? 100 : on->scale.high);
    }
    putchar('\n');
}

static canvas lay_out(const cli_picture *picture) {
    canvas on = {picture, cli_picture_rows(picture), cli_picture_columns(picture),
                 cli_picture_scale(picture)};
    on.label_width = on.rows->tokens ? ROW_TOKEN_WIDTH + 5 : 9;
    double largest = fmax(fabs(on.scale.low), fabs(on.scale.high));
    on.decimals = largest < 0.1 ? 4 : 2;
    on.cell_width = picture->kind == CLI_CELLS_TOKENS ? TOKEN_WIDTH + 6
                    : picture->kind == CLI_CELLS_PATTERN
                        ? 4
                        : snprintf(NULL, 0, " -%.*f ", on.decimals, largest);
    return on;
}

void cli_draw_terminal(const cli_picture *picture) {
    canvas on = lay_out(picture);
    printf("%s%s%s\n", CLI_BOLD,
           cli_escaped(CLI_FORMAT("%s, %s", picture->title, picture->model), CLI_AS_LINE),
           CLI_PLAIN);
    for (int i = 0; i < picture->notes.count; i++)
        puts(cli_escaped(picture->notes.items[i], CLI_AS_LINE));

    // Panels stand side by side where they fit, and one that does not is cut into bands.
    int room = cli_terminal_width() - on.label_width - 1, columns = on.columns->numbers.count;
    int band = (int)lt_max(1, room / on.cell_width);
    int panel_width = (int)lt_max(columns * on.cell_width + PANEL_GAP, 20);
    int abreast = panel_width > columns * on.cell_width + PANEL_GAP
                      ? 1
                      : (int)lt_max(1, (room + PANEL_GAP) / panel_width);
    int panels = (int)lt_min(cli_picture_panels(picture), MOST_PANELS);
    for (on.first_panel = 0; on.first_panel < panels; on.first_panel = on.end_panel) {
        on.end_panel = (int)lt_min(panels, on.first_panel + abreast);
        for (on.first_column = 0; on.first_column < columns; on.first_column = on.end_column) {
            on.end_column = (int)lt_min(columns, on.first_column + band);
            draw_part(&on);
        }
    }
    draw_legend(&on);
    if (panels < cli_picture_panels(picture))
        printf("These are the first %d of %d panels: choose with --layers and --heads, or see all "
               "with --out FILE.html\n",
               panels, cli_picture_panels(picture));
}
