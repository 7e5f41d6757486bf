//! An HTTP server on loopback that answers as it is told.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::decode::{self, Totals};
use crate::stand_in::wait_until;

#[derive(Clone)]
pub enum Reply {
    /// The status with any headers, and the body.
    With(&'static str, Vec<u8>),
    Stall,
    HangUp,
}

pub const OK: Reply = status("200 OK");

pub const fn status(line: &'static str) -> Reply {
    Reply::With(line, Vec::new())
}

#[derive(Clone)]
pub struct Request {
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: Vec<u8>,
    pub time: Instant,
    pub is_taken: bool,
}

struct State {
    /// The last is repeated.
    replies: VecDeque<Reply>,
    requests: Vec<Request>,
}

pub struct Receiver {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl Receiver {
    pub fn new(replies: &[Reply]) -> Receiver {
        Receiver::with_tls(replies, None)
    }

    pub fn with_tls(replies: &[Reply], tls: Option<Arc<ServerConfig>>) -> Receiver {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let receiver = Receiver {
            url: format!("{scheme}://{}", listener.local_addr().unwrap()),
            state: Arc::new(Mutex::new(State {
                replies: replies.to_vec().into(),
                requests: Vec::new(),
            })),
        };
        let state = receiver.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (state, tls) = (state.clone(), tls.clone());
                thread::spawn(move || match tls {
                    Some(tls) => serve(
                        StreamOwned::new(ServerConnection::new(tls).unwrap(), stream),
                        &state,
                    ),
                    None => serve(stream, &state),
                });
            }
        });
        receiver
    }

    pub fn reply(&self, reply: Reply) {
        self.state.lock().unwrap().replies = [reply].into();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().unwrap().requests.clone()
    }

    /// Decodes all that it has taken.
    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        (self.requests().iter().filter(|it| it.is_taken))
            .for_each(|it| decode::request(it, &mut totals));
        totals
    }

    pub fn await_samples(&self, count: u64) {
        wait_until("all samples have come", || {
            self.totals().values().sum::<u64>() >= count
        });
    }
}

fn serve(stream: impl Read + Write, state: &Mutex<State>) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let lines = (&mut stream).lines().map_while(Result::ok);
        let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let Some((first, rest)) = lines.split_first() else {
            return Ok(());
        };
        let headers = rest.iter().filter_map(|line| line.split_once(": "));
        let headers = BTreeMap::from_iter(
            headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())),
        );
        let mut body = vec![0; headers["content-length"].parse().unwrap()];
        stream.read_exact(&mut body)?;

        let mut state = state.lock().unwrap();
        let reply = state.replies[0].clone();
        if state.replies.len() > 1 {
            state.replies.pop_front();
        }
        state.requests.push(Request {
            path: first
                .strip_prefix("POST ")
                .unwrap()
                .replace(" HTTP/1.1", ""),
            headers,
            body,
            time: Instant::now(),
            is_taken: matches!(&reply, Reply::With("200 OK", body) if body.is_empty()),
        });
        drop(state);
        match reply {
            Reply::With(status, body) => {
                let head = format!(
                    "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n",
                    body.len()
                );
                stream
                    .get_mut()
                    .write_all(&[head.as_bytes(), &body].concat())?;
            }
            Reply::Stall => return stream.read(&mut [0]).map(drop),
            Reply::HangUp => return Ok(()),
        }
    }
}
