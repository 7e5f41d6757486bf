//! The `sframe` command: parses the command line, and hands it to a subcommand.

#![forbid(unsafe_code)]

mod generate;
mod habits;

use std::ffi::OsString;
use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use sframe_unwind_agent as agent;
use sframe_unwind_common::say;
use sframe_unwind_inspect::{check, dump};
use sframe_unwind_recorder::{doctor, probe, record, stack, status};
use sframe_unwind_report::{self as report, diff};
use sframe_unwind_top as top;

/// Profiles with complete call stacks, without frame pointers
#[derive(Parser)]
#[command(name = "sframe", version)]
enum Command {
    /// Sample a command, running processes or the whole machine into perf.data
    Record(record::Args),
    Report(report::Args),
    Diff(diff::Args),
    Top(top::Args),
    Agent(agent::Args),
    /// Record the stack, and values, at each call of a function
    Probe(probe::Args),
    /// Print the stack of every thread of a process, without stopping it
    Stack(stack::Args),
    /// Show the module's tables and counters, or a process's executable files
    Status(status::Args),
    Dump(dump::Args),
    Check(check::Args),
    /// Say whether this machine can profile, and if not, why
    Doctor,
    /// Write the man pages and the completions for bash, zsh and fish
    Generate(generate::Args),
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Record(args) => return record::run(args),
        Command::Report(args) => report::run(args)?,
        Command::Diff(args) => diff::run(args)?,
        Command::Top(args) => return top::run(args),
        Command::Agent(args) => return agent::run(args),
        Command::Probe(args) => return probe::run(args),
        Command::Stack(args) => stack::run(args)?,
        Command::Status(args) => status::run(args)?,
        Command::Dump(args) => dump::run(args)?,
        Command::Check(args) => return check::run(args),
        Command::Doctor => return doctor::run(),
        Command::Generate(args) => generate::run(&args, Command::command())?,
    }
    Ok(ExitCode::SUCCESS)
}

/// Parses the command line. `record` and `top` would take all but the first number of `-p $(pidof NAME)` for
/// the command, so those get a `-p` of their own.
fn parse(mut words: Vec<OsString>) -> Command {
    loop {
        let command =
            Command::try_parse_from(&words).unwrap_or_else(|error| refuse(&words, &error));
        let args = match &command {
            Command::Record(args) => args,
            Command::Top(args) => args.recording(),
            _ => return command,
        };
        let (at, count) = (words.len() - args.command.len(), args.leading_pids());
        if count == 0 || words[at - 1] == "--" {
            return command;
        }
        let pids = words[at..][..count].join(",".as_ref() as &std::ffi::OsStr);
        words.splice(at..at + count, ["-p".into(), pids]);
    }
}

/// Exits with clap's message, or with advice for a habit from perf.
fn refuse(words: &[OsString], error: &clap::Error) -> ! {
    let verb = words.get(1).and_then(|word| word.to_str());
    let Some(advice) = habits::advice(verb.unwrap_or_default(), error) else {
        error.exit()
    };
    say(advice);
    std::process::exit(error.exit_code())
}

fn main() -> ExitCode {
    run(parse(std::env::args_os().collect())).unwrap_or_else(|error| {
        let cause = error.root_cause().downcast_ref::<io::Error>();
        if cause.is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

#[cfg(test)]
mod tests {
    use super::{parse, Command};

    #[test]
    fn numbers_after_a_pid_are_pids() {
        for (line, pids, command) in [
            ("-p 1 2 3 --duration 1", &[1, 2, 3][..], ""),
            ("-p 1 2 sleep 3", &[1, 2], "sleep 3"),
            ("-p 1 2 -- 3", &[1, 2], "3"),
            ("7 -p 1 2", &[], "7 -p 1 2"),
        ] {
            let words = ["sframe", "record"].into_iter().chain(line.split(' '));
            let Command::Record(args) = parse(words.map(Into::into).collect()) else {
                unreachable!()
            };
            let found = args.processes.pid.iter().flat_map(|list| &list.0);
            assert!(found.eq(pids), "{line}");
            assert!(args.command.iter().eq(command.split_whitespace()), "{line}");
        }
    }
}
