//! Messages between host and guest: a kind, a little-endian 32-bit length, and that many bytes.

use std::io::{self, Read, Write};

/// The most data in one message.
pub const MAX_DATA: usize = 32 * 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// Init runs and listens. This is the guest's first message.
    Booted,
    /// Input for the command; an empty one ends it. This is the host's only message.
    Stdin(Vec<u8>),
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// A piece of a tar archive of the working folder.
    Archive(Vec<u8>),
    /// Init could not do its part, for this reason.
    Failed(String),
    /// The command's exit status as a shell would give it.
    Exited(u8),
    /// The kernel's taint flags. This is the guest's last message.
    Taint(u64),
}

impl Message {
    pub fn send(&self, output: &mut impl Write) -> io::Result<()> {
        let (kind, data): (u8, &[u8]) = match self {
            Message::Booted => (0, &[]),
            Message::Stdin(data) => (1, data),
            Message::Stdout(data) => (2, data),
            Message::Stderr(data) => (3, data),
            Message::Archive(data) => (4, data),
            Message::Failed(reason) => (5, reason.as_bytes()),
            Message::Exited(status) => (6, &[*status]),
            Message::Taint(flags) => (7, &flags.to_le_bytes()),
        };
        if data.len() > MAX_DATA {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        output.write_all(&[&[kind][..], &(data.len() as u32).to_le_bytes(), data].concat())
    }

    pub fn receive(input: &mut impl Read) -> io::Result<Message> {
        let invalid = || io::Error::from(io::ErrorKind::InvalidData);
        let mut header = [0; 5];
        input.read_exact(&mut header)?;
        let [kind, length @ ..] = header;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_DATA {
            return Err(invalid());
        }
        let mut data = vec![0; length];
        input.read_exact(&mut data)?;
        Ok(match kind {
            0 => Message::Booted,
            1 => Message::Stdin(data),
            2 => Message::Stdout(data),
            3 => Message::Stderr(data),
            4 => Message::Archive(data),
            5 => Message::Failed(String::from_utf8_lossy(&data).into_owned()),
            6 => Message::Exited(*data.first().ok_or_else(invalid)?),
            7 => Message::Taint(u64::from_le_bytes(data.try_into().map_err(|_| invalid())?)),
            _ => return Err(invalid()),
        })
    }
}
