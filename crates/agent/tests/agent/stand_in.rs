//! This test program as an agent, with a stand-in for the recorder that its standard input steers.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;
use std::{env, thread};

use clap::Parser;
use sframe_unwind::abi::{self, FieldHead};
use sframe_unwind::stack::End;
use sframe_unwind_common::{clock, say};
use sframe_unwind_recording::live::Open;
use sframe_unwind_recording::{side_band, Event, Intake, Role};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::support::{self, Program, Sample, CLOCK, OFF_CPU, PID};

const INTERVAL: Duration = Duration::from_millis(20);
pub const HOSTILE: &str = "\x1b[2J\"}{,a=b";
pub const HOSTILE_SHOWN: &str = r#"\x1b[2J"}{,a=b"#;
/// The samples on the CPU that [`Agent::round`] gives. There is a wait too.
pub const ROUND: u64 = 10;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    args: sframe_unwind_agent::Args,
}

/// Gives `app` two threads and a twin, and `db` a thread, each in the cgroup of its name.
fn samples(app: &Program, line: &str) -> Vec<Sample> {
    let sample = |[pid, tid]: [u32; 2], stack: &[&str]| {
        let head = FieldHead {
            length: 8,
            tag: FieldHead::CGROUP,
        };
        let cgroup = u64::MAX - u64::from(pid == PID + 2);
        Sample {
            pid,
            tid,
            values: [head.as_bytes(), cgroup.as_bytes()].concat(),
            ..Sample::at(clock::now(), app.stack(stack))
        }
    };
    let (main, second, twin, db) = ([PID; 2], [PID, PID + 9], [PID + 1; 2], [PID + 2; 2]);
    match line.split_once(' ') {
        Some(("scatter", count)) => {
            let stack = |number: u32| {
                Vec::from_iter((0..16).map(|bit| ["parse", "hash"][number as usize >> bit & 1]))
            };
            Vec::from_iter((0..count.parse().unwrap()).map(|number| sample(main, &stack(number))))
        }
        Some(("hash", count)) => vec![sample(main, &["hash", "main"]); count.parse().unwrap()],
        _ => [
            vec![sample(main, &["hash", "parse", "main"]); 3],
            vec![sample(second, &["hash", "parse", "main"]); 2],
            vec![sample(twin, &["hash", "parse", "main"])],
            vec![sample(db, &[HOSTILE, "main"]); 3],
            vec![Sample {
                end: End::NoRule,
                ..sample(db, &["parse"])
            }],
            vec![Sample {
                event: OFF_CPU,
                ..sample(db, &["wait", "main"])
            }],
        ]
        .concat(),
    }
}

fn record(open: Open) -> anyhow::Result<()> {
    let names = ["main", "parse", "hash", "wait", HOSTILE];
    let app = Program::with_functions(env::current_dir()?.join("app.so"), &names, &[]);
    let event = |id, config, role| Event {
        event: abi::Event {
            id,
            kind: 1,
            config,
            ..abi::Event::default()
        },
        role,
        ..Event::default()
    };
    let events = [event(CLOCK, 0, Role::Plain), event(OFF_CPU, 9, Role::Looks)];
    let mut intake = Intake::new(&events, |capture| open(&events, capture))?;
    for (pid, name) in (PID..).zip(["app", "app", "db"]) {
        intake.side_band(&side_band::comm(pid, pid, name.as_bytes(), 0))?;
        intake.side_band(&app.mappings(pid, 0))?;
    }
    fs::remove_file(&app.path)?;
    intake.started();
    for line in io::stdin().lines() {
        (samples(&app, &line?).iter()).try_for_each(|it| intake.samples(&it.bytes()))?;
        // Records are in order two rounds later.
        for _ in 0..4 {
            thread::sleep(INTERVAL);
            intake.end_round()?;
        }
        println!("\ndone");
    }
    intake.finish(clock::now()).map(drop)
}

/// It is also that process.
#[test]
fn an_agent_of_its_own_ends_with_its_input() {
    if let Ok(flags) = env::var("AGENT_WITH") {
        let flags = Flags::parse_from(
            ["agent", "--interval=20ms"]
                .into_iter()
                .chain(flags.split_whitespace()),
        );
        let served = sframe_unwind_agent::serve(&flags.args, record);
        std::process::exit(
            served
                .map_err(|error| say(format_args!("{error:#}")))
                .is_err()
                .into(),
        );
    }
    let home = Home::new();
    assert!(home
        .start("--dir profiles", &[])
        .stop()
        .contains("0 samples taken"));
}

/// The folder that agents work in.
pub struct Home(TempDir);

pub struct Agent {
    child: Child,
    output: BufReader<ChildStdout>,
    log: PathBuf,
}

impl Home {
    pub fn new() -> Home {
        Home(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// It gets no other variables, and so no proxy.
    pub fn start(&self, flags: &str, variables: &[(&str, &str)]) -> Agent {
        let log = self.path(format!("log-{}", clock::now()));
        let mut child = Command::new(env::current_exe().unwrap())
            .args(["::an_agent_of_its_own", "--nocapture"])
            .current_dir(self.path(""))
            .env_clear()
            .envs(env::vars().filter(|it| it.0 == "PATH"))
            .envs([("AGENT_WITH", flags), ("SFRAME_SPOOL", "spool")])
            .envs(variables.iter().copied())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(&log).unwrap())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        Agent { child, output, log }
    }

    /// Returns what an agent says that must not start.
    pub fn refusal(&self, flags: &str, variables: &[(&str, &str)]) -> String {
        let mut agent = self.start(flags, variables);
        assert!(!agent.child.wait().unwrap().success(), "{flags}");
        agent.log()
    }

    pub fn report(&self, arguments: &str) -> anyhow::Result<String> {
        let arguments = Vec::from_iter(arguments.split_whitespace());
        let report = support::report(&self.path("profiles"), &self.path("report"), &arguments)?;
        Ok(String::from_utf8_lossy(&report).into())
    }

    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let mut files = Vec::from_iter(
            fs::read_dir(self.path(folder))
                .unwrap()
                .map(|it| it.unwrap().path()),
        );
        files.sort();
        files
    }
}

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    for _ in 0..6000 {
        if condition() {
            return;
        }
        thread::sleep(Duration::from_millis(20));
    }
    panic!("it never came to hold that {what}");
}

impl Agent {
    /// Returns once the recorder has passed the samples on, which takes a few intervals.
    pub fn give(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
        let is_done = (&mut self.output)
            .lines()
            .any(|line| line.unwrap() == "done");
        assert!(is_done, "{}", self.log());
    }

    pub fn round(&mut self) {
        self.give("round");
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn await_log(&self, text: &str) {
        wait_until(&format!("the log has {text}"), || self.log().contains(text));
    }

    /// Ends its input, and returns its log.
    pub fn stop(mut self) -> String {
        assert!(self.child.wait().unwrap().success(), "{}", self.log());
        self.log()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}
