// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! `sframe record`, `status`, `stack` and `doctor`, as their users meet them.

mod attaching;
mod doctor;
mod endings;
mod events;
mod growth;
mod hotplug;
mod live;
mod names;
mod rewrites;
mod rights;
mod support;
mod targets;

use sframe_unwind_tests::{cases, ktap};

use {
    attaching::*, doctor::*, endings::*, events::*, growth::*, hotplug::*, live::*, names::*,
    rewrites::*, rights::*, targets::*,
};

fn main() -> std::process::ExitCode {
    ktap::main(cases![
        event_cpu_split_is_70_30,
        event_blocked_split_is_70_30,
        event_off_cpu_has_threads_that_never_wake,
        event_off_cpu_beside_another,
        event_default_suits_the_machine,
        event_tracepoint_counts_exactly,
        event_tracepoint_with_a_count_is_weighed,
        event_breakpoints_count_exactly,
        event_modifiers_choose_the_mode,
        event_max_stack_cuts_and_extends,
        event_rate_is_lowered_to_the_modules_limit,
        event_stock_perf_names_kernel_and_user_frames,
        event_stock_perf_learns_the_builds_of_kernel_and_modules,
        event_of_the_recorder_is_no_demand_on_the_drop_in,
        target_300_short_processes,
        target_process_older_than_the_module,
        target_threads_born_while_attaching_count_once,
        target_process_without_its_main_thread,
        target_with_children_that_exist,
        target_time_namespace,
        target_cpu_list,
        target_cgroup,
        target_pid_namespace,
        target_shared_by_several_recorders,
        attaching_can_be_interrupted,
        attaching_loses_no_samples_and_is_no_part_of_the_duration,
        hotplug_cpu_that_comes_back,
        hotplug_cpu_that_was_offline_at_the_start,
        hotplug_cpu_that_was_not_present_at_the_start,
        hotplug_off_cpu,
        hotplug_probe,
        hotplug_process_that_began_unseen_is_named,
        hotplug_visit_that_went_unsampled_is_told_of,
        rewrite_between_two_loads,
        rewrite_by_a_new_file,
        rewrite_of_a_program_before_its_next_run,
        rewrite_through_a_mapping_that_lasts,
        rewrite_before_the_recorder_has_looked,
        rewrite_or_chown_of_a_library_that_is_new,
        rewrite_that_only_a_container_sees,
        rewrite_with_no_inotify_to_be_had,
        rewrite_of_a_library_that_stays_loaded,
        ending_passes_on_the_exit_status,
        ending_by_signal_leaves_a_whole_file,
        ending_by_duration,
        ending_by_sigkill_keeps_what_was_written,
        ending_on_a_full_disk_keeps_what_was_written,
        ending_at_the_start_keeps_the_old_file,
        ending_shows_losses,
        ending_shows_throttling,
        ending_names_the_file_at_fault,
        ending_late_takes_no_more_memory,
        names_of_programs_that_are_deleted_unseen,
        names_of_files_out_of_reach_are_counted_as_missing,
        names_and_sleepers_outlast_a_killed_recorder,
        growth_with_a_burst_of_mappings,
        growth_of_stack_with_many_threads,
        rights_without_the_module,
        rights_without_cap_perfmon,
        rights_with_cap_perfmon_alone,
        rights_at_debians_paranoid_level,
        doctor_finds_nothing_wrong,
        doctor_without_the_module,
        doctor_without_rights,
        doctor_at_debians_paranoid_level,
        doctor_and_the_others_refuse_another_abi,
        live_status_of_the_module,
        live_status_of_a_process,
        live_stack_of_every_thread,
        live_stack_options,
        live_stack_escapes_names,
    ])
}
