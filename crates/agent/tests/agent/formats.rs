//! What each kind of server is sent.

use std::fs;
use std::process::Command;

use sframe_unwind_common::host_name;

use crate::decode::{self, Labels, Totals};
use crate::receiver::{Receiver, OK};
use crate::stand_in::{Home, HOSTILE_SHOWN, ROUND};
use crate::support::run;

fn send_two_rounds(flag: &str) -> (Home, Receiver) {
    let (home, receiver) = (Home::new(), Receiver::new(&[OK]));
    let mut agent = home.start(
        &format!(
            "{flag} {}/ --dir profiles --label cloud.zone=é",
            receiver.url
        ),
        &[],
    );
    agent.round();
    agent.round();
    receiver.await_samples(2 * (ROUND + 1));
    agent.stop();
    (home, receiver)
}

/// `keys` are those for the host, the service, the process and the zone.
fn expected([cpu, off_cpu]: [&str; 2], keys: [&str; 4]) -> Totals {
    let rows = [
        (cpu, "app", "main;parse;hash".into(), 12),
        (cpu, "db", format!("main;{HOSTILE_SHOWN}"), 6),
        (cpu, "db", "[cut off: no_rule];parse".into(), 2),
        (off_cpu, "db", "main;wait".into(), 2),
    ];
    Totals::from(rows.map(|(kind, process, stack, count)| {
        let values = [&host_name(), process, process, "é"].map(String::from);
        let labels = Labels::from_iter(keys.map(String::from).into_iter().zip(values));
        ((kind.into(), labels, stack), count)
    }))
}

#[test]
fn pyroscope_and_parca_get_a_series_for_each_program() {
    for flag in ["--pyroscope", "--parca"] {
        let keys = ["host", "service_name", "process", "cloud_zone"];
        let totals = send_two_rounds(flag).1.totals();
        assert_eq!(
            totals,
            expected(["process_cpu:cpu", "off_cpu:off_cpu"], keys)
        );
    }
}

#[test]
fn the_official_messages_read_otlp() {
    let receiver = send_two_rounds("--otlp").1;
    let keys = [
        "host.name",
        "service.name",
        "process.executable.name",
        "cloud.zone",
    ];
    let kinds = ["samples:count:cpu:nanoseconds", "off_cpu:nanoseconds"];
    assert_eq!(receiver.totals(), expected(kinds, keys));

    let request = &receiver.requests()[0];
    assert_eq!(request.path, "/v1development/profiles");
    let tables = decode::otlp_request(request).dictionary.unwrap();
    let attribute = |indices: &[i32]| {
        let attribute = &tables.attribute_table[indices[0] as usize];
        let key = &tables.string_table[attribute.key_strindex as usize];
        format!("{key}={}", decode::string(&attribute.value))
    };
    assert_eq!(
        attribute(&tables.location_table[1].attribute_indices),
        "profile.frame.type=native"
    );
    assert!(attribute(&tables.mapping_table[1].attribute_indices)
        .starts_with("process.executable.build_id.gnu="));
}

#[test]
#[ignore = "needs Go's pprof"]
fn gos_pprof_reads_the_folder_and_what_servers_get() {
    let top = |files: Vec<std::path::PathBuf>, focus: &str| {
        let mut command = Command::new(std::env::var_os("SFRAME_EXEC").unwrap_or("env".into()));
        let flags = [
            "go",
            "tool",
            "pprof",
            "-symbolize=none",
            "-top",
            "-sample_index=samples",
            focus,
        ];
        run(command.args(flags).args(files))
    };
    for flag in ["--pyroscope", "--parca"] {
        let (home, receiver) = send_two_rounds(flag);
        fs::create_dir(home.path("sent")).unwrap();
        let series = receiver
            .requests()
            .into_iter()
            .flat_map(|it| decode::series(&it));
        let on_cpu = series.filter(|(labels, _)| labels.iter().any(|it| it.1 == "process_cpu"));
        for (number, (_, profile)) in on_cpu.enumerate() {
            fs::write(home.path(format!("sent/{number}")), profile).unwrap();
        }
        let sent = top(home.files("sent"), "-focus=hash");
        assert!(sent.contains("12, 60.00% of 20 total"), "{sent}");

        let mut files = home.files("profiles");
        files.retain(|it| it.to_string_lossy().ends_with("-cpu.pb.gz"));
        let kept = top(files, "-tagfocus=process=db");
        assert!(
            kept.contains("8, 40.00% of 20 total") && kept.contains(HOSTILE_SHOWN),
            "{kept}"
        );
    }
}

#[test]
fn an_interval_beyond_pyroscopes_limits_comes_in_parts() {
    let (home, receiver) = (Home::new(), Receiver::new(&[OK]));
    let mut agent = home.start(&format!("--pyroscope {}", receiver.url), &[]);
    agent.give("scatter 20000");
    agent.await_log("sending to");
    receiver.await_samples(20_000);
    assert_eq!(receiver.totals().len(), 20_000);
}
