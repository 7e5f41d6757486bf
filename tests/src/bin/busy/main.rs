// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! A machine on which much happens besides the profile: maps and files change, memory runs short,
//! and programs run that nobody is looking at.

mod builds;
mod changes;
mod never_less;

use std::process::ExitCode;

use sframe_unwind_tests::{cases, ktap};

use self::{builds::*, changes::*, never_less::*};

fn main() -> ExitCode {
    ktap::main(cases![
        other_threads_change_the_map,
        file_is_rewritten_with_the_same_size_and_mtime,
        file_is_rewritten_through_a_shared_mapping,
        file_is_rewritten_while_it_stays_loaded,
        file_is_rewritten_and_mapped_along_with_another,
        idle_exec_compiles_nothing_large,
        tables_are_not_built_by_the_program,
        attaching_builds_tables_in_the_recorder,
        attaching_perf_builds_tables_of_running_processes,
        demand_lasts_while_a_tool_waits,
        unmounting_right_after_exit,
        shrinker_frees_tables_of_deleted_files,
        drop_in_never_gives_less_than_the_kernel,
    ])
}
