// parts.json, which says what a harvest in parts is of: the number of parts, the model, the request
// and the prompts. The first part to arrive writes it, nothing changes it, and every part must
// agree with it. The parts share no other file.
#ifndef LT_CLI_HARVEST_PLAN_H
#define LT_CLI_HARVEST_PLAN_H

#include "cli/harvest/store.h"

// Writes the plan in `folder`, or checks the store's part against the plan that is there.
lt_code cli_plan_join(const char *folder, const cli_store *store, lt_error *err);

// Fails if the folder holds a harvest in parts.
lt_code cli_plan_refuse(const char *folder, lt_error *err);

// The part's own folder, inside the common one.
const char *cli_part_folder(const char *folder, cli_part part);

#endif
