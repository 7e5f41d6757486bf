//! Tokens, TLS, variables, and what is refused.

use std::fs;
use std::process::Command;
use std::sync::Arc;

use clap::Args as _;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::receiver::{status, Receiver, Reply, OK};
use crate::stand_in::Home;
use crate::support::run;

const SECRET: &str = "s3cr3t-t0ken";

#[test]
fn a_token_is_read_anew_and_never_logged() {
    let echo = Reply::With("401 No", format!("bad token {SECRET}").into());
    let (home, receiver) = (Home::new(), Receiver::new(&[echo]));
    fs::write(home.path("token"), format!("\u{feff}{SECRET}\r\n")).unwrap();
    let mut agent = home.start(
        &format!(
            "--pyroscope {} --pyroscope-token-file token --tenant t",
            receiver.url
        ),
        &[],
    );
    agent.give("hash 1");
    agent.await_log("401 bad token [secret]");
    fs::write(home.path("new"), "me:word").unwrap();
    fs::rename(home.path("new"), home.path("token")).unwrap();
    receiver.reply(OK);
    receiver.await_samples(1);
    agent.give("hash 1");
    receiver.await_samples(2);
    assert!(!agent.stop().contains(SECRET));

    let requests = receiver.requests();
    assert_eq!(
        requests[0].headers["authorization"],
        format!("Bearer {SECRET}")
    );
    assert_eq!(requests[0].headers["x-scope-orgid"], "t");
    assert_eq!(
        requests.last().unwrap().headers["authorization"],
        "Basic bWU6d29yZA=="
    );
}

#[test]
fn a_token_goes_to_its_own_server_alone() {
    let (home, other) = (Home::new(), Receiver::new(&[OK]));
    let moved = format!("307 Moved\r\nLocation: {}/api/profiles/writeraw", other.url);
    let parca = Receiver::new(&[status(moved.leak())]);
    let flags = format!("--parca {} --pyroscope {}", parca.url, other.url);
    let mut agent = home.start(&flags, &[("SFRAME_PARCA_TOKEN", SECRET)]);
    agent.give("hash 1");
    agent.await_log("answers 307");
    other.await_samples(1);
    assert!(parca.requests()[0].headers["authorization"].ends_with(SECRET));
    assert!(matches!(&other.requests()[..], [only] if !only.headers.contains_key("authorization")));
}

#[test]
fn the_variables_of_otlp_apply() {
    let (home, receiver) = (Home::new(), Receiver::new(&[OK]));
    let (base, whole) = (
        format!("{}/base/", receiver.url),
        format!("{}/whole?key={SECRET}", receiver.url),
    );
    let variables = [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &*base),
        ("OTEL_EXPORTER_OTLP_HEADERS", "api-key = a%20b, x=y=z"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_EXPORTER_OTLP_PROFILES_PROTOCOL", "http/protobuf"),
        ("OTEL_EXPORTER_OTLP_PROFILES_ENDPOINT", &*whole),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "none"),
    ];
    for (count, used) in [(1, 4), (2, 6)] {
        let mut agent = home.start("", &variables[..used]);
        agent.give("hash 1");
        receiver.await_samples(count);
        assert!(!agent.stop().contains(SECRET));
    }
    let [first, second] = &receiver.requests()[..] else {
        panic!()
    };
    assert_eq!(first.path, "/base/v1development/profiles");
    assert_eq!(second.path, format!("/whole?key={SECRET}"));
    assert_eq!(
        [&first.headers["api-key"], &first.headers["x"]],
        ["a b", "y=z"]
    );
    assert!(
        first.headers["content-encoding"] == "gzip"
            && !second.headers.contains_key("content-encoding")
    );
    assert!(home
        .refusal("", &variables[..3])
        .contains("only as http/protobuf"));
}

#[test]
#[expect(deprecated, reason = "it is the agent's provider")]
fn tls_is_verified() {
    let home = Home::new();
    let serve = |address: &str| {
        let [certificate, key] = ["pem", "key"].map(|it| home.path(format!("{address}.{it}")));
        run(Command::new("openssl")
            .args(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
                    .split(' '),
            )
            .args([
                "-addext",
                "basicConstraints=CA:FALSE",
                "-addext",
                &format!("subjectAltName=IP:{address}"),
            ])
            .args(["-out".as_ref(), &*certificate, "-keyout".as_ref(), &*key]));
        let config = rustls::ServerConfig::builder_with_provider(
            rustls::crypto::ring::default_provider().into(),
        );
        let config = config
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth();
        let chain = vec![CertificateDer::from_pem_file(certificate).unwrap()];
        let config = config.with_single_cert(chain, PrivateKeyDer::from_pem_file(key).unwrap());
        Receiver::with_tls(&[OK], Some(Arc::new(config.unwrap())))
    };
    let (right, misnamed) = (serve("127.0.0.1"), serve("127.0.0.2"));
    for flags in [
        right.url.clone(),
        format!("{} --ca-file 127.0.0.2.pem", misnamed.url),
    ] {
        let mut agent = home.start(&format!("--parca {flags}"), &[]);
        agent.give("hash 1");
        agent.await_log("certificate");
        agent.stop();
    }
    assert!(right.requests().is_empty() && misnamed.requests().is_empty());
    let _agent = home.start(
        &format!("--parca {} --ca-file 127.0.0.1.pem", right.url),
        &[],
    );
    right.await_samples(2);
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    let (home, receiver) = (Home::new(), Receiver::new(&[OK]));
    let (url, with_password) = (
        &receiver.url,
        receiver.url.replace("//", &format!("//me:{SECRET}@")),
    );
    fs::write(home.path("file"), "\n").unwrap();
    let first = home.start("--dir busy", &[]);
    first.await_log("writing to");
    for (flags, cause) in [
        (format!("--parca {with_password}"), "password in a URL"),
        (format!("--parca {}", &url[7..]), "begins with http"),
        (
            format!("--parca {url} --parca-token-file none"),
            "cannot read none",
        ),
        (format!("--parca {url} --parca-token-file file"), "one line"),
        (format!("--parca {url} --ca-file file"), "no certificate"),
        ("--dir file".into(), "cannot write to file"),
        ("--dir busy".into(), "another agent"),
        ("--dir a --label a-b=c".into(), "only letters"),
        ("--dir a --label __name__=c".into(), "begins with a letter"),
        ("--dir a --label unit=c".into(), "itself"),
        ("--dir a --label a.b=c --label a_b=d".into(), "twice"),
        ("--dir a --keep 10".into(), "size such as"),
    ] {
        let log = home.refusal(&flags, &[]);
        assert!(
            log.contains(cause) && !log.contains(SECRET),
            "{flags}: {log}"
        );
    }
}

#[test]
fn the_configuration_file_has_every_variable_and_valid_examples() {
    let file = include_str!("../../../../install/systemd/agent.conf");
    let examples = Vec::from_iter(
        file.lines()
            .filter_map(|line| line.strip_prefix("#SFRAME_")?.split_once('=')),
    );
    let command = sframe_unwind_agent::Args::augment_args(clap::Command::new("agent"));
    let mut words = vec!["agent".to_owned()];
    for (argument, name) in command
        .get_arguments()
        .filter_map(|it| Some((it, it.get_env()?)))
    {
        let example = examples
            .iter()
            .find(|it| *name == *format!("SFRAME_{}", it.0));
        let value = example.unwrap_or_else(|| panic!("{name:?}")).1;
        words.push(format!("--{}={value}", argument.get_long().unwrap()).replace("=yes", ""));
    }
    assert_eq!(words.len() - 1, examples.len());
    command.try_get_matches_from(words).unwrap();
}
