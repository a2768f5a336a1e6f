// What a harvest asks of the file system, in ways that also hold where several machines share it.
#ifndef LT_CLI_HARVEST_FOLDER_H
#define LT_CLI_HARVEST_FOLDER_H

#include "cli/flags.h"

#define CLI_SHARD_PREFIX "shard-"
#define CLI_MANIFEST "harvest.json"

// Makes the folder and its parents, which other processes may be making too.
lt_code cli_folder_make(const char *folder, lt_error *err);

// The names that match a shell pattern, in no order. A folder that does not exist has none.
lt_code cli_folder_list(const char *folder, const char *pattern, cli_strings *names, lt_error *err);

// Keeps other harvests out of the folder until the command ends. If another has it, this waits or
// fails. Some file systems have no locks, or keep them to one machine, so the lock only spares
// duplicate work, and nothing relies on it.
lt_code cli_folder_lock(const char *folder, bool wait, lt_error *err);

// Makes the folder's new names survive a crash.
void cli_folder_sync(const char *folder);

#endif
