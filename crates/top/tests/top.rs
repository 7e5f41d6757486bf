//! The view in a pseudo-terminal with an emulator at its other end, fed with known records.

#[path = "../../report/tests/support/mod.rs"]
mod support;

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, thread};

use clap::Parser;
use rustix::process::{Pid, Signal};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};
use sframe_unwind::abi;
use sframe_unwind_common::{clock, say};
use sframe_unwind_recording::{side_band, Event, Intake, Sink};
use sframe_unwind_report::Shown;
use sframe_unwind_symbols::Mapping;
use sframe_unwind_top as top;
use tempfile::TempDir;
use zerocopy::IntoBytes;

use self::support::{Program, Sample, BASE, CLOCK, EXIT, FORK, PID};

const HOSTILE: &str = "\x1b[2J\x1b]0;x\x07<b>";
const HOSTILE_SHOWN: &str = r"\x1b[2J\x1b]0;x\x07<b>";
/// The samples of each round, innermost frame first.
const ROUND: [(usize, &[&str]); 4] = [
    (4, &["hash", "parse", "main"]),
    (2, &["hash", "store", "main"]),
    (3, &["parse", "main"]),
    (1, &[HOSTILE, "main"]),
];

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    display: top::Display,
}

fn mappings(app: &Program, pid: u32, time: u64) -> Vec<u8> {
    let segments = app.segments.iter().map(|&[offset, address, size]| Mapping {
        pid,
        start: BASE + address,
        size,
        offset,
        file: app.id.clone(),
        path: app.path.as_os_str().as_bytes(),
    });
    segments.flat_map(|it| side_band::mmap(&it, time)).collect()
}

/// Returns the side band of a child that executes the program, and exits.
fn short_life(app: &Program, pid: u32) -> Vec<u8> {
    const COMM: u32 = 3;
    const EXEC: u16 = 1 << 13;
    let time = clock::now();
    let id = abi::SampleId {
        pid,
        tid: pid,
        time,
        cpu: 0,
        id: CLOCK,
    };
    let record = |kind, misc, body: &[u8]| support::record(kind, misc, &[body, id.as_bytes()]);
    let family = [[pid, PID, pid, PID].as_bytes(), time.as_bytes()].concat();
    [
        record(FORK, 0, &family),
        record(
            COMM,
            EXEC,
            &[[pid, pid].as_bytes(), b"child\0\0\0"].concat(),
        ),
        mappings(app, pid, time),
        record(EXIT, 0, &family),
    ]
    .concat()
}

/// Stands in for the recorder. The files `shift`, `scatter` and `end` in its folder steer it.
fn record(open: sframe_unwind_recording::live::Open) -> anyhow::Result<()> {
    let names = ["main", "parse", "store", "hash", "late", HOSTILE];
    let app = Program::with_functions(env::current_dir()?.join("app.so"), &names, &[]);
    let event = abi::Event {
        id: CLOCK,
        kind: 1,
        ..abi::Event::default()
    };
    let events = [Event {
        name: "cpu-clock".into(),
        event,
        off_cpu: false,
        arguments: Vec::new(),
        role: Default::default(),
    }];
    let mut intake = Intake::new(&events, |capture| open(&events, capture))?;
    intake.side_band(&side_band::comm(PID, PID, b"app", 0))?;
    intake.side_band(&mappings(&app, PID, 0))?;
    // A program keeps its names when its file has gone.
    if !Path::new("scatter").exists() {
        fs::remove_file(&app.path)?;
    }
    say("a message");

    intake.started();
    let mut children = PID + 1..;
    let (mut random, addresses) = (fastrand::Rng::with_seed(1), app.stack(&names));
    while !intake.sink().has_enough() && !Path::new("end").exists() {
        let stacks = if Path::new("scatter").exists() {
            for pid in children.by_ref().take(200) {
                intake.side_band(&short_life(&app, pid))?;
            }
            let mut stack = || Vec::from_iter((0..30).map(|_| addresses[random.usize(..6)]));
            Vec::from_iter((0..1000).map(|_| stack()))
        } else if Path::new("shift").exists() {
            vec![app.stack(&["late", "main"])]
        } else {
            Vec::from_iter(ROUND.iter().flat_map(|it| vec![app.stack(it.1); it.0]))
        };
        for stack in stacks {
            intake.samples(&Sample::at(clock::now(), stack).bytes())?;
        }
        intake.end_round()?;
        File::options()
            .create(true)
            .append(true)
            .open("rounds")?
            .write_all(b".")?;
        thread::sleep(Duration::from_millis(5));
    }
    intake.finish(clock::now()).map(drop)
}

/// Returns a process that shows that recording. It runs only the test below.
fn viewer(folder: &Path, flags: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([
        "--exact",
        "batch_tables_are_plain_and_hottest_first",
        "--nocapture",
    ]);
    command
        .current_dir(folder)
        .env("TOP_WITH", flags)
        .env("TERM", "xterm");
    command
}

fn rows(text: &str) -> Vec<String> {
    let rows = text.lines().filter(|line| line.get(6..7) == Some("%"));
    let is_time = |word: &&str| word.ends_with('s') || word.parse::<f64>().is_ok();
    let words = rows.map(|line| line.split_whitespace().filter(|it| !is_time(it)));
    words.map(|row| Vec::from_iter(row).join(" ")).collect()
}

#[test]
fn batch_tables_are_plain_and_hottest_first() {
    if let Ok(flags) = env::var("TOP_WITH") {
        if termios::isatty(std::io::stdin()) {
            rustix::process::setsid().unwrap();
            rustix::process::ioctl_tiocsctty(std::io::stdin()).unwrap();
        }
        let flags = Flags::parse_from(["top"].into_iter().chain(flags.split(' ')));
        return top::show(&flags.display, Shown::Script, record).unwrap();
    }
    let folder = tempfile::tempdir().unwrap();
    let text = support::run(&mut viewer(
        folder.path(),
        "--batch --iterations 3 -d 20ms --limit 2",
    ));
    assert_eq!(
        rows(&text),
        ["60.0% 60.0% hash", "70.0% 30.0% parse"].repeat(3),
        "{text}"
    );
    assert!(!text.contains('\x1b'));
    let text = support::run(&mut viewer(
        folder.path(),
        "-n 1 -d 20ms --limit 2 --by-total",
    ));
    assert_eq!(rows(&text), ["100.0% main", "70.0% 30.0% parse"], "{text}");
}

/// Each round has 1,000 stacks that were never seen, whose labels alone take 120 kB, and 200 processes
/// that come and go.
#[test]
fn memory_stays_flat() {
    let folder = tempfile::tempdir().unwrap();
    File::create(folder.path().join("scatter")).unwrap();
    let mut viewer = viewer(folder.path(), "--batch -d 1ms");
    let mut child = Killed(
        viewer
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()
            .unwrap(),
    );
    let mut peak_after = |count| {
        wait(
            || rounds(folder.path()) >= count,
            || "the rounds do not come".into(),
        );
        assert_eq!(child.0.try_wait().unwrap(), None);
        let status = fs::read_to_string(format!("/proc/{}/status", child.0.id())).unwrap();
        let peak = status
            .split_once("VmHWM:")
            .unwrap()
            .1
            .split_whitespace()
            .next();
        peak.unwrap().parse::<u64>().unwrap()
    };
    let (early, late) = (peak_after(60), peak_after(300));
    println!("{early} kB, then {late} kB");
    assert!(late < early + 5000, "{early} kB, then {late} kB");
}

fn rounds(folder: &Path) -> u64 {
    fs::metadata(folder.join("rounds")).map_or(0, |it| it.len())
}

fn wait(mut condition: impl FnMut() -> bool, otherwise: impl Fn() -> String) {
    for _ in 0..30_000 {
        if condition() {
            return;
        }
        thread::sleep(Duration::from_millis(10));
    }
    panic!("{}", otherwise());
}

struct Killed(Child);

impl Drop for Killed {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

struct Terminal {
    child: Killed,
    folder: TempDir,
    keyboard: File,
    emulator: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    /// Returns once it shows the first table.
    fn open() -> Terminal {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let keyboard = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&keyboard).unwrap();
        termios::tcsetwinsize(&keyboard, size(24, 80)).unwrap();
        let line = || pty::ioctl_tiocgptpeer(&keyboard, flags).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let mut viewer = viewer(folder.path(), "-d 20ms");
        let child = Killed(
            viewer
                .stdin(line())
                .stdout(line())
                .stderr(line())
                .spawn()
                .unwrap(),
        );

        let emulator = Arc::new(Mutex::new(vt100::Parser::new(24, 80, 0)));
        let (mut output, fed) = (keyboard.try_clone().unwrap(), emulator.clone());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(length @ 1..) = output.read(&mut bytes) {
                fed.lock().unwrap().process(&bytes[..length]);
            }
        });
        let terminal = Terminal {
            child,
            folder,
            keyboard,
            emulator,
        };
        terminal.shows_all();
        terminal
    }

    fn text(&self) -> String {
        let emulator = self.emulator.lock().unwrap();
        Vec::from_iter(emulator.screen().rows(0, 200)).join("\n")
    }

    fn has(&self, text: &str) {
        wait(|| self.text().contains(text), || self.text());
    }

    fn shows(&self, expected: &[&str]) {
        wait(|| rows(&self.text()) == expected, || self.text());
    }

    fn shows_all(&self) {
        let hostile = format!("10.0% 10.0% {HOSTILE_SHOWN}");
        self.shows(&[
            "60.0% 60.0% hash",
            "70.0% 30.0% parse",
            &hostile,
            "100.0% main",
            "20.0% store",
        ]);
    }

    fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    fn steer(&self, name: &str) {
        File::create(self.folder.path().join(name)).unwrap();
    }

    /// Checks that it ends well, and leaves the terminal as it has found it.
    fn ends(&mut self) {
        wait(
            || self.child.0.try_wait().unwrap().is_some(),
            || "it goes on".into(),
        );
        assert!(self.child.0.wait().unwrap().success(), "{}", self.text());
        self.has("sframe: a message");
        let modes = termios::tcgetattr(&self.keyboard).unwrap().local_modes;
        assert!(modes.contains(LocalModes::ECHO | LocalModes::ICANON | LocalModes::ISIG));
        let emulator = self.emulator.lock().unwrap();
        assert!(!emulator.screen().alternate_screen() && !emulator.screen().hide_cursor());
    }
}

fn size(ws_row: u16, ws_col: u16) -> Winsize {
    Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    }
}

const DOWN: &str = "\x1b[B";
const LEFT: &str = "\x1b[D";

#[test]
fn keys_sort_and_lead_to_callers_and_callees() {
    let mut terminal = Terminal::open();
    assert!(!terminal.text().contains("a message"));
    terminal.press("c");
    terminal.has("Callers of hash");
    terminal.shows(&[
        "60.0% 60.0% hash",
        "40.0% ├─ parse",
        "40.0% │ main",
        "40.0% │ app",
        "20.0% └─ store",
        "20.0% main",
        "20.0% app",
    ]);
    terminal.press(&format!("{DOWN}e"));
    terminal.shows(&["70.0% 30.0% parse", "40.0% 40.0% hash"]);
    terminal.press(LEFT);
    terminal.shows_all();
    terminal.press("s");
    let hostile = format!("10.0% 10.0% {HOSTILE_SHOWN}");
    terminal.shows(&[
        "100.0% main",
        "70.0% 30.0% parse",
        "60.0% 60.0% hash",
        "20.0% store",
        &hostile,
    ]);
    terminal.press("q");
    terminal.ends();
}

#[test]
fn search_narrows_the_list_and_saving_keeps_what_is_shown() {
    let mut terminal = Terminal::open();
    terminal.press("/Rq");
    terminal.has("No function's name has this text");
    terminal.press("\x7f\r");
    let found = ["70.0% 30.0% parse", "20.0% store"];
    terminal.shows(&found);
    terminal.steer("top-1.svg");
    terminal.press("w");
    terminal.has("saved top-2.txt and top-2.svg");
    terminal.press(&format!("{DOWN}\rw"));
    terminal.has("saved top-3.txt");
    let read = |name| fs::read_to_string(terminal.folder.path().join(name)).unwrap();
    assert_eq!(read("top-1.svg"), "");
    assert_eq!(rows(&read("top-2.txt")), found);
    assert!(read("top-2.svg").contains("<title>parse (") && !read("top-2.svg").contains("<b>"));
    assert_eq!(
        rows(&read("top-3.txt")),
        ["20.0% store", "20.0% 20.0% hash"]
    );
    assert!(
        read("top-3.svg").contains("<title>store (") && !read("top-3.svg").contains("<title>parse")
    );
    terminal.press("\x03");
    terminal.ends();
}

#[test]
fn a_pause_holds_the_table_while_the_recording_goes_on() {
    let mut terminal = Terminal::open();
    terminal.press("p");
    terminal.has("PAUSED");
    terminal.steer("shift");
    // The queues hold far fewer rounds, so by then the screen has been offered the new profile.
    let later = rounds(terminal.folder.path()) + 100;
    wait(
        || rounds(terminal.folder.path()) > later,
        || "it is stuck".into(),
    );
    terminal.shows_all();
    terminal.press("p");
    let shifted = ["100.0% 100.0% late", "100.0% main"];
    terminal.shows(&shifted);

    // The last table stays behind when the recording ends.
    terminal.steer("end");
    terminal.ends();
    terminal.shows(&shifted);
}

#[test]
fn a_small_window_scrolls() {
    let mut terminal = Terminal::open();
    let resize = |terminal: &Terminal, rows, columns| {
        terminal.emulator.lock().unwrap().set_size(rows, 80);
        termios::tcsetwinsize(&terminal.keyboard, size(rows, columns)).unwrap();
        rustix::process::kill_process(Pid::from_child(&terminal.child.0), Signal::WINCH).unwrap();
    };
    resize(&terminal, 6, 60);
    terminal.shows(&["60.0% 60.0% hash", "70.0% 30.0% parse"]);
    terminal.press(&DOWN.repeat(9));
    terminal.shows(&["100.0% main", "20.0% store"]);
    resize(&terminal, 2, 3);
    terminal.shows(&[]);
    resize(&terminal, 24, 80);
    terminal.shows_all();
}
