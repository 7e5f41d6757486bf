//! Makes recordings without the module, and reports on them.

#![allow(dead_code, reason = "each test program uses its own part")]

mod program;
mod sample;

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Parser;
use serde_json::Value;
use sframe_unwind::abi::{self, SampleId};
use sframe_unwind_recording::side_band;
use sframe_unwind_recording::{Event, FileSink, Intake, Summary};
use sframe_unwind_report as report;
use sframe_unwind_symbols::{FileId, Mapping};
use tempfile::TempDir;
use zerocopy::IntoBytes;

pub use self::program::*;
pub use self::sample::*;

/// No real process has so high a number.
pub const PID: u32 = 5_000_000;
/// The identifiers of the two events.
pub const CLOCK: u64 = 1;
pub const OFF_CPU: u64 = 2;
pub const PERIOD: u64 = 250_000;
/// Where programs are mapped.
pub const BASE: u64 = 0x5555_0000_0000;

/// The kinds of record for [`Scene::task_record`].
pub const EXIT: u32 = 4;
pub const FORK: u32 = 7;

/// Runs a command that must succeed, and returns its output.
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into()
}

fn inode_of(path: &Path) -> FileId {
    inode(fs::metadata(path).unwrap().ino())
}

fn inode(inode: u64) -> FileId {
    FileId::Inode {
        major: 0,
        minor: 0,
        inode,
        generation: 0,
    }
}

/// A folder with a recording that is being made.
pub struct Scene {
    folder: TempDir,
    writer: Option<Intake<FileSink>>,
}

impl Scene {
    /// Begins a recording of `cpu-clock` in a process named `app`.
    pub fn new() -> Scene {
        Scene::with_events(&[CLOCK])
    }

    pub fn with_events(ids: &[u64]) -> Scene {
        let event = |&id: &u64| {
            let (name, config, period) = if id == CLOCK {
                ("cpu-clock", 0, PERIOD)
            } else {
                ("off-cpu", 3, 1)
            };
            let event = abi::Event {
                id,
                kind: 1,
                config,
                period,
                ..abi::Event::default()
            };
            Event {
                name: name.into(),
                event,
                off_cpu: id == OFF_CPU,
                ..Event::default()
            }
        };
        Scene::of(ids.iter().map(event).collect())
    }

    pub fn of(events: Vec<Event>) -> Scene {
        let folder = tempfile::tempdir().unwrap();
        let file = File::create_new(folder.path().join("perf.data")).unwrap();
        let writer =
            Intake::new(&events, |capture| FileSink::create(file, &events, capture)).unwrap();
        let mut scene = Scene {
            folder,
            writer: Some(writer),
        };
        scene.side_band(&side_band::comm(PID, PID, b"app", 0));
        scene
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn writer(&mut self) -> &mut Intake<FileSink> {
        self.writer.as_mut().unwrap()
    }

    pub fn side_band(&mut self, record: &[u8]) {
        self.writer().side_band(record).unwrap();
    }

    /// Adds a side-band record that only the kernel makes. `body` is the part before its `SampleId`.
    pub fn kernel_record(
        &mut self,
        kind: u32,
        misc: u16,
        body: &[u8],
        [pid, tid]: [u32; 2],
        time: u64,
    ) {
        let id = SampleId {
            pid,
            tid,
            time,
            cpu: 0,
            id: 999,
        };
        self.side_band(&record(kind, misc, &[body, id.as_bytes()]));
    }

    pub fn exec(&mut self, pid: u32, name: &[u8; 8], time: u64) {
        const COMM: u32 = 3;
        const EXEC: u16 = 1 << 13;
        let body = [[pid, pid].as_bytes(), name].concat();
        self.kernel_record(COMM, EXEC, &body, [pid, pid], time);
    }

    /// Adds the fork or the exit of a task whose parent is [`PID`].
    pub fn task_record(&mut self, kind: u32, task: [u32; 2], time: u64) {
        self.child_record(kind, task, PID, time);
    }

    pub fn child_record(&mut self, kind: u32, [pid, tid]: [u32; 2], parent: u32, time: u64) {
        let body = [[pid, parent, tid, parent].as_bytes(), time.as_bytes()].concat();
        self.kernel_record(kind, 0, &body, [pid, tid], time);
    }

    /// Maps memory that has a name such as `//anon`, and no file that could be opened.
    pub fn map_memory(&mut self, name: &str, pid: u32, code: Range<u64>, time: u64) {
        let mapping = Mapping {
            pid,
            start: code.start,
            size: code.end - code.start,
            offset: 0,
            file: inode(0),
            path: name.as_bytes(),
        };
        self.side_band(&side_band::mmap(&mapping, time));
    }

    /// Builds a library of these functions, and maps it at the start of the recording.
    pub fn program(&mut self, names: &[impl AsRef<[u8]>]) -> Program {
        let program = Program::with_functions(self.path("app.so"), names, &[]);
        self.map(&program, PID, 0);
        program
    }

    pub fn map(&mut self, program: &Program, pid: u32, time: u64) {
        self.side_band(&program.mappings(pid, time));
    }

    pub fn add(&mut self, sample: &Sample) {
        self.add_bytes(&sample.bytes());
    }

    pub fn add_bytes(&mut self, records: &[u8]) {
        self.writer().samples(records).unwrap();
    }

    pub fn finish(&mut self, end_time: u64) -> Summary {
        self.writer
            .take()
            .unwrap()
            .finish(end_time)
            .unwrap()
            .unwrap()
    }

    /// Ends rounds, as an idle recorder does, until `condition` holds.
    pub fn rounds_until(&mut self, condition: impl Fn(&Scene) -> bool) {
        for _ in 0..1200 {
            self.writer().end_round().unwrap();
            if condition(self) {
                return;
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
        }
        panic!("it never came to hold");
    }

    /// Reports in a process that has only these variables. Returns the report, and what it said.
    pub fn report_apart(&self, arguments: &[&str], variables: &[(&str, &str)]) -> (String, String) {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["::a_process_of_its_own_reports", "--nocapture"])
            .current_dir(self.path(""))
            .env_clear()
            .env("REPORT_WITH", arguments.join(" "))
            .envs(variables.iter().copied())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        let report = fs::read_to_string(self.path("report")).unwrap();
        (report, String::from_utf8(output.stderr).unwrap())
    }

    pub fn try_report(&self, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
        report(&self.path("perf.data"), &self.path("report"), arguments)
    }

    pub fn report(&self, arguments: &[&str]) -> String {
        String::from_utf8(self.try_report(arguments).unwrap()).unwrap()
    }

    pub fn folded(&self, arguments: &[&str]) -> String {
        self.report(&[&["--format", "folded"], arguments].concat())
    }

    pub fn json(&self, arguments: &[&str]) -> Vec<Value> {
        let lines = self.report(&[&["--format", "json"], arguments].concat());
        lines
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }
}

#[derive(Parser)]
pub struct Report {
    #[command(flatten)]
    pub args: report::Args,
}

/// It is also that process.
#[test]
fn a_process_of_its_own_reports() {
    if let Ok(arguments) = std::env::var("REPORT_WITH") {
        let words = ["report", "-oreport"]
            .into_iter()
            .chain(arguments.split_whitespace());
        return report::run(Report::parse_from(words).args).unwrap();
    }
    let mut scene = Scene::new();
    scene.finish(1);
    assert!(scene.report_apart(&[], &[]).1.contains("has no samples"));
}

/// Runs `sframe report`, and returns what it wrote.
pub fn report(input: &Path, output: &Path, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
    // The developer's own symbol servers have no part in a test.
    static OFFLINE: std::sync::Once = std::sync::Once::new();
    OFFLINE.call_once(|| std::env::remove_var("DEBUGINFOD_URLS"));
    let files = [
        "report",
        "-i",
        input.to_str().unwrap(),
        "-o",
        output.to_str().unwrap(),
    ];
    report::run(Report::try_parse_from([&files, arguments].concat())?.args)?;
    Ok(fs::read(output)?)
}
