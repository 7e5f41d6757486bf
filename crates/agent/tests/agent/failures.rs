//! Servers that fail, stall and come back, and agents that restart.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use opentelemetry_proto::tonic::collector::profiles::v1development as otlp;
use prost::Message;

use crate::receiver::{status, Receiver, Reply, OK};
use crate::stand_in::{wait_until, Agent, Home, ROUND};

const FLAGS: [&str; 3] = ["pyroscope", "parca", "otlp"];

fn arrived(receiver: &Receiver) -> u64 {
    receiver.totals().values().sum()
}

/// Returns the samples that a log tells of as dropped.
fn dropped(log: &str) -> u64 {
    let counts = log.split("dropped a profile of ").skip(1);
    counts
        .map(|rest| rest.split(' ').next().unwrap().parse::<u64>().unwrap())
        .sum()
}

fn metric(agent: &Agent, name: &str) -> u64 {
    let log = agent.log();
    let address = log
        .split("metrics are at http://")
        .nth(1)
        .unwrap()
        .split('/')
        .next()
        .unwrap();
    assert!(address.starts_with("127.0.0.1:"));
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream
        .write_all(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
        .unwrap();
    stream.read_to_string(&mut answer).unwrap();
    let value = answer
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.expect(&answer).parse().unwrap()
}

#[test]
fn nothing_is_lost_to_a_server_that_hangs_up_is_busy_or_stalls() {
    let replies = [
        Reply::HangUp,
        status("429 Slow\r\nRetry-After: 2"),
        Reply::Stall,
        status("503 Away"),
        OK,
    ];
    let (home, receivers) = (Home::new(), FLAGS.map(|_| Receiver::new(&replies)));
    let flags = FLAGS
        .iter()
        .zip(&receivers)
        .map(|(flag, it)| format!("--{flag} {} ", it.url));
    let mut agent = home.start(&(String::from_iter(flags) + "--timeout 3s"), &[]);
    (0..3).for_each(|_| agent.round());
    for receiver in &receivers {
        receiver.await_samples(3 * (ROUND + 1));
        let times = Vec::from_iter(receiver.requests().iter().map(|it| it.time));
        let pauses = [(0, 250), (1, 2000), (3, 2000)];
        assert!(pauses
            .iter()
            .all(|&(at, least)| times[at + 1] - times[at] >= Duration::from_millis(least)));
    }
    let log = agent.stop();
    for (flag, receiver) in FLAGS.iter().zip(&receivers) {
        assert_eq!(arrived(receiver), 33);
        assert!(
            log.contains(&format!("{flag}: 33 delivered, 0 dropped\n")),
            "{log}"
        );
        assert!(home.files(&format!("spool/{flag}")).is_empty());
    }
}

#[test]
fn a_full_spool_drops_the_oldest_and_the_rest_survives_a_kill() {
    for flag in FLAGS {
        let (home, receiver) = (Home::new(), Receiver::new(&[Reply::Stall]));
        let flags = format!(
            "--{flag} {} --timeout 1h --spool-size 16K --metrics 0",
            receiver.url
        );
        let mut agent = home.start(&flags, &[]);
        agent.give("hash 1");
        wait_until("a request stalls", || !receiver.requests().is_empty());
        (2..=9).for_each(|count| agent.give(&format!("hash {count}")));
        let counter = format!("sframe_dropped_samples_total{{destination=\"{flag}\"}}");
        // The one that is on its way stays, and the last three do.
        wait_until("all is spooled", || {
            metric(&agent, &counter) == 2 + 3 + 4 + 5 + 6
        });
        assert_eq!(metric(&agent, "sframe_samples_total"), 45);
        assert_eq!(metric(&agent, "sframe_complete_stacks_total"), 45);
        wait_until("the spool is within its bound", || {
            home.files(&format!("spool/{flag}")).len() == 4
        });
        let log = agent.log();
        drop(agent);

        receiver.reply(OK);
        let agent = home.start(&flags, &[]);
        receiver.await_samples(25);
        agent.stop();
        assert_eq!((arrived(&receiver), dropped(&log)), (25, 20), "{log}");
    }
}

#[test]
fn an_agent_ends_though_its_server_is_away_and_the_next_one_delivers() {
    let (home, receiver) = (Home::new(), Receiver::new(&[Reply::HangUp]));
    let flags = format!("--parca {}", receiver.url);
    let mut agent = home.start(&flags, &[]);
    agent.round();
    let log = agent.stop();
    assert!(
        log.contains("0 delivered, 0 dropped; 2 files left"),
        "{log}"
    );

    fs::write(home.path("spool/parca/20200101T000000.000Z-cpu.pb.gz"), "").unwrap();
    receiver.reply(OK);
    let agent = home.start(&flags, &[]);
    receiver.await_samples(ROUND + 1);
    assert!(agent.stop().contains("is damaged"));
}

#[test]
fn what_a_server_refuses_is_dropped_and_counted() {
    let partial_success = Some(otlp::ExportProfilesPartialSuccess {
        rejected_profiles: 1,
        error_message: "too old".into(),
    });
    let partial = otlp::ExportProfilesServiceResponse { partial_success }.encode_to_vec();
    for (flag, refusal) in [
        ("pyroscope", Reply::With("400 Bad", b"too old".into())),
        ("parca", Reply::With("413 Large", b"too old".into())),
        ("otlp", Reply::With("500 Broken", b"\x12\x07too old".into())),
        ("otlp", Reply::With("200 OK", partial)),
    ] {
        let (home, receiver) = (Home::new(), Receiver::new(&[refusal, OK]));
        let mut agent = home.start(&format!("--{flag} {}", receiver.url), &[]);
        agent.give("hash 3");
        agent.give("hash 4");
        receiver.await_samples(4);
        let log = agent.stop();
        assert_eq!((arrived(&receiver), dropped(&log)), (4, 3), "{log}");
        assert!(
            log.contains(" too old\n") && log.contains("4 delivered, 3 dropped"),
            "{log}"
        );
    }
}

#[test]
fn a_profile_that_breaks_the_server_does_not_block_the_next() {
    let (home, receiver) = (Home::new(), Receiver::new(&[status("500 Broken")]));
    let mut agent = home.start(&format!("--pyroscope {}", receiver.url), &[]);
    agent.give("hash 3");
    agent.give("hash 4");
    wait_until("both were tried", || {
        let requests = receiver.requests();
        requests.iter().any(|it| it.body != requests[0].body)
    });
}
