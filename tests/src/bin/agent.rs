// SPDX-License-Identifier: MIT OR GPL-2.0-only

//! `sframe agent` on the module. The native tests of `crates/agent` have the servers.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::{chown, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitCode};

use anyhow::{bail, ensure, Context, Result};
use nix::sys::signal::{kill, Signal};
use nix::unistd::Pid;
use sframe_unwind_tests::process::{output, AS_USER, SUBJECT};
use sframe_unwind_tests::recorder::words;
use sframe_unwind_tests::{cases, diag, ktap, module, run, wait_until, Background};

fn main() -> ExitCode {
    ktap::main(cases![
        every_sample_is_accounted_for_while_a_server_stalls,
        sigterm_writes_the_last_interval,
        short_processes_in_short_cgroups_have_names_and_labels,
        a_wait_weighs_its_time,
        the_unit_has_the_fewest_capabilities,
    ])
}

const UNIT: &str = include_str!("../../../install/systemd/sframe-agent.service");
const PYTHON: &str = "import posix
def work(): posix.getppid()
print(flush=True)
while True: work()";

struct Agent(Child);

impl Agent {
    fn start(flags: &str) -> Result<Agent> {
        Agent::start_as(flags, &mut Command::new("sframe"))
    }

    fn start_as(flags: &str, command: &mut Command) -> Result<Agent> {
        let _ = fs::remove_dir_all("profiles");
        let command = command.args(words(&format!("agent --dir profiles {flags}")));
        let mut agent = Agent(command.stderr(File::create("log")?).spawn()?);
        wait_until("the agent has begun", || {
            ensure!(
                agent.0.try_wait()?.is_none(),
                "{}",
                fs::read_to_string("log")?
            );
            Ok(fs::read_to_string("log")?.contains("writing to"))
        })?;
        Ok(agent)
    }

    /// Returns its log.
    fn stop(mut self) -> Result<String> {
        kill(Pid::from_raw(self.0.id().try_into()?), Signal::SIGTERM)?;
        let (status, log) = (self.0.wait()?, fs::read_to_string("log")?);
        ensure!(status.success(), "the agent ended with {status}: {log}");
        Ok(log)
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Returns the folded stacks that the folder has so far.
fn folded(flags: &str) -> Result<Vec<(String, u64)>> {
    let report = output(&words(&format!(
        "sframe report -i profiles --format folded {flags}"
    )))?;
    let line = |line: &str| {
        let (stack, count) = line.rsplit_once(' ').context("no count")?;
        Ok((stack.into(), count.parse()?))
    };
    String::from_utf8(report.stdout)?
        .lines()
        .map(line)
        .collect()
}

fn count(flags: &str, part: &str) -> Result<u64> {
    let stacks = folded(flags)?.into_iter();
    Ok(stacks.filter(|it| it.0.contains(part)).map(|it| it.1).sum())
}

fn await_samples(flags: &str, part: &str) -> Result<()> {
    wait_until(&format!("{part} is sampled"), || {
        std::thread::sleep(std::time::Duration::from_millis(500));
        Ok(count(flags, part)? >= 5)
    })
}

fn taken() -> Result<u64> {
    module::number(&module::status()?, "/counters/samples")
}

fn service(line: &str) -> Result<Background> {
    let mut service = Background::spawn(&words(line))?;
    service.read_line()?;
    Ok(service)
}

fn every_sample_is_accounted_for_while_a_server_stalls() -> Result<()> {
    // It accepts connections, and never answers.
    let server = match TcpListener::bind("127.0.0.1:0") {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            return sframe_unwind_tests::skip("this kernel lacks IP");
        }
        server => server?,
    };
    fs::copy(&*SUBJECT, "app")?;
    let (app, before) = (service("./app service")?, taken()?);
    fs::remove_file("app")?;
    let mut python = Background::spawn(&["python3", "-S", "-c", PYTHON, "hush"])?;
    python.read_line()?;
    let agent = Agent::start(&format!(
        "-F 99 --interval 1 --off-cpu --metrics --spool spool --timeout 1h --pyroscope http://{}",
        server.local_addr()?
    ))?;
    await_samples("--comm app", ";work")?;
    await_samples("--comm python3", "<module>;work")?;
    let metrics = run(&words("wget -qO- http://127.0.0.1:9477/metrics"))?;
    ensure!(
        metrics.contains("\nsframe_module_table_bytes "),
        "{metrics}"
    );
    drop((app, python));
    let (log, taken) = (agent.stop()?, taken()? - before);
    diag!("{log}");

    let report = run(&words("sframe report -i profiles --idle --view process"))?;
    let words = Vec::from_iter(report.split_whitespace());
    let counts = words.windows(2).filter(|it| it[1].starts_with("sample"));
    let kept: u64 = counts.filter_map(|it| it[0].parse::<u64>().ok()).sum();
    ensure!(kept == taken, "the module took {taken}: {report}");
    ensure!(log.contains(&format!(": {taken} samples taken, 0 lost")));
    ensure!(log.contains("pyroscope: 0 delivered, 0 dropped; "));
    let told = run(&["sh", "-c", "zcat profiles/* spool/*/* | grep -c hush || :"])?;
    ensure!(told.trim() == "0", "a command line was written");
    Ok(())
}

fn sigterm_writes_the_last_interval() -> Result<()> {
    let (_app, before) = (service("SUBJECT service")?, taken()?);
    let agent = Agent::start("--interval 1h")?;
    wait_until("there are samples", || Ok(taken()? > before + 40))?;
    ensure!(fs::read_dir("profiles")?.count() == 0);
    agent.stop()?;
    ensure!(fs::read_dir("profiles")?.count() == 1 && count("", ";work")? > 0);
    Ok(())
}

fn short_processes_in_short_cgroups_have_names_and_labels() -> Result<()> {
    let (id, pod) = ("ab".repeat(32), "8f0e1c2d-3b4a-4c5d-9e6f-7a8b9c0d1e2f");
    let groups = [
        ("web.service".into(), "--label unit=web.service".into()),
        (
            format!("pod{pod}/{id}"),
            format!("--label pod={pod} --label container={id}"),
        ),
    ];
    // As systemd does. Until then, the kernel reports no new cgroup.
    let enable = |controller| fs::write("/sys/fs/cgroup/cgroup.subtree_control", controller);
    enable("+pids").or_else(|_| enable("+memory"))?;
    let agent = Agent::start("-F 199 --interval 1 --label zone=a")?;
    for (round, (group, _)) in groups.iter().cycle().take(24).enumerate() {
        let (folder, kind) = (format!("/sys/fs/cgroup/{group}"), round % 2);
        let (copy, program) = (format!("copy-{round}"), format!("copy-{round}/app-{kind}"));
        fs::create_dir(&copy)?;
        fs::copy(&*SUBJECT, &program)?;
        fs::create_dir_all(&folder)?;
        let line = format!("echo $$ >{folder}/cgroup.procs; exec {program} spin 50");
        run(&["sh", "-c", &line])?;
        fs::remove_dir_all(copy)?;
        fs::remove_dir(folder)?;
    }
    fs::remove_dir(format!("/sys/fs/cgroup/pod{pod}"))?;
    agent.stop()?;
    for (kind, (_, labels)) in groups.iter().enumerate() {
        let (comm, labels): (_, &String) = (format!("--comm app-{kind}"), labels);
        let all = folded(&comm)?;
        ensure!(all == folded(&format!("{comm} {labels} --label zone=a"))?);
        let in_work = count(&comm, ";work")?;
        ensure!(in_work > 0 && in_work == count(&format!("{comm} --symbol _start"), ";work")?);
        // The linker's stub for lazy binding has no name, and is never a caller.
        let nameless = count(&format!("{comm} --no-kernel"), &format!("[app-{kind}];"))?;
        ensure!(nameless == 0, "{all:?}");
        ensure!(count(labels, &format!("app-{}", 1 - kind))? == 0);
    }
    Ok(())
}

/// There are fewer looks in a round than threads, so each must stand for more than its round.
fn a_wait_weighs_its_time() -> Result<()> {
    const THREADS: f64 = 200.0;
    let _sleepers = service(&format!(
        "{} {THREADS}",
        sframe_unwind_tests::workload("record-burst")
    ))?;
    let agent = Agent::start("--interval 1 --off-cpu")?;
    let start = std::time::Instant::now();
    wait_until("each thread has been looked at", || {
        std::thread::sleep(std::time::Duration::from_secs(2));
        let report = output(&words(
            "sframe report -i profiles -e off-cpu --symbol sleeper --view thread --threshold 0",
        ))?;
        Ok(String::from_utf8(report.stdout)?
            .matches("record-burst")
            .count() as f64
            == THREADS)
    })?;
    let share = || -> Result<f64> {
        let seconds = count("-e off-cpu", ";sleeper;")? as f64 / 1e6;
        Ok(seconds / THREADS / start.elapsed().as_secs_f64())
    };
    // The start and the interval that is not yet written count for less and less.
    wait_until("the waits weigh most of the time", || Ok(share()? > 0.6))?;
    agent.stop()?;
    let share = share()?;
    diag!("the waits weigh {share:.2} of the time");
    ensure!(share < 1.2);
    ensure!(count("-e off-cpu", "kthreadd")? == 0);
    Ok(())
}

fn capability(name: &str) -> Result<libc::c_ulong> {
    Ok(match name {
        "CAP_DAC_READ_SEARCH" => 2,
        "CAP_SYS_PTRACE" => 19,
        "CAP_SYS_ADMIN" => 21,
        "CAP_SYSLOG" => 34,
        _ => bail!("nothing shows that {name} is needed"),
    })
}

/// Runs the agent with some capabilities. Tells whether it names a private program, a script and the kernel.
fn names_all_with(capabilities: Vec<libc::c_ulong>) -> Result<bool> {
    let mut command = Command::new("sframe");
    // SAFETY: The child only makes system calls that take numbers.
    unsafe {
        command.pre_exec(move || {
            for capability in (0..64).filter(|it| !capabilities.contains(it)) {
                libc::prctl(libc::PR_CAPBSET_DROP, capability);
            }
            Ok(())
        });
    }
    let Ok(agent) = Agent::start_as("-F 99 --interval 1", &mut command) else {
        return Ok(false);
    };
    if await_samples("--comm app", "")
        .and_then(|()| await_samples("--comm python3", ""))
        .is_err()
    {
        return Ok(false);
    }
    wait_until("a system call is sampled", || {
        Ok(count("", "getppid")? + count("", "[kernel]")? > 0)
    })?;
    agent.stop()?;
    let nameless = folded("")?.into_iter().find(|it| it.0.contains("[kernel]"));
    diag!("a stack that lacks a name of the kernel's: {nameless:?}");
    let found = [
        count("--comm app", ";work")?,
        count("--comm python3", "<module>")?,
        u64::from(nameless.is_none()),
    ];
    diag!("{found:?}");
    Ok(!found.contains(&0))
}

fn the_unit_has_the_fewest_capabilities() -> Result<()> {
    let line = UNIT
        .lines()
        .find_map(|it| it.strip_prefix("CapabilityBoundingSet="));
    let names = Vec::from_iter(line.context("the unit has no bound")?.split(' '));
    let all = names
        .iter()
        .map(|it| capability(it))
        .collect::<Result<Vec<_>>>()?;
    fs::copy(&*SUBJECT, "app")?;
    fs::set_permissions("app", fs::Permissions::from_mode(0o700))?;
    chown("app", Some(1000), Some(1000))?;
    let _app = service("AS_USER none ./app service")?;
    let mut python = Background::spawn(&[&AS_USER, "none", "python3", "-S", "-c", PYTHON])?;
    python.read_line()?;

    let level = "/proc/sys/kernel/perf_event_paranoid";
    let before = fs::read(level)?;
    fs::write(level, "3")?;
    let without =
        |lacking| names_all_with(all.iter().copied().filter(|&it| it != lacking).collect());
    let results: Result<Vec<_>> = [64].into_iter().chain(all.clone()).map(without).collect();
    fs::write(level, before)?;
    let results = results?;
    ensure!(results[0], "the agent lacks something with {names:?}");
    ensure!(
        !results[1..].contains(&true),
        "of {names:?}, these are spare: {:?}",
        &results[1..]
    );
    Ok(())
}
