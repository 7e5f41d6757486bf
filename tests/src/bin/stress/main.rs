// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! No input, race or shortage may crash or hang the machine, leak memory, or spoil the stacks of
//! another process. The workbench gives this program four CPUs.

mod endurance;
mod files;
mod held;
mod ioctls;
mod limits;
mod shortage;
mod storms;
mod watch;

use std::process::ExitCode;

use sframe_unwind_tests::{cases, ktap};

use self::{endurance::*, files::*, held::*, ioctls::*, limits::*, shortage::*, storms::*};

fn main() -> ExitCode {
    ktap::main(cases![
        storm_of_fork_exec_and_exit,
        storm_of_threads_and_signals,
        storm_of_dlopen_and_mmap,
        blocked_threads,
        recorder_stopped_and_killed,
        cpu_hotplug,
        hostile_stacks,
        damaged_tables,
        library_truncated_while_mapped,
        file_system_unmounted_after_use,
        fuse_server_never_answers,
        stranger_touches_a_library,
        limit_on_sparse_files,
        limit_on_changing_files,
        limit_on_table_memory,
        limit_on_recorders,
        random_ioctls,
        ordinary_user_learns_nothing,
        mapped_file_is_held_until_perf_has_its_record,
        private_files_take_the_right_to_trace,
        allocation_fails_in_requests,
        allocation_fails_in_task_work,
        allocation_fails_in_insmod,
        cycles_of_insmod_and_rmmod,
        soak,
    ])
}
