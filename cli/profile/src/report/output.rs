//! Where a report goes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{ensure, Result};

/// Standard output, or a file that is left as it is until there is something to put in it.
pub(super) struct Output<'a> {
    path: Option<&'a Path>,
    writer: Option<Box<dyn Write>>,
}

impl<'a> Output<'a> {
    pub fn new(path: Option<&'a Path>, input: &Path) -> Result<Output<'a>> {
        let identity = |path| {
            fs::metadata(path)
                .ok()
                .map(|metadata| (metadata.dev(), metadata.ino()))
        };
        ensure!(
            path.is_none_or(|path| identity(path) != identity(input)),
            "the report would overwrite the recording; name another file with -o"
        );
        Ok(Output { path, writer: None })
    }

    fn writer(&mut self) -> io::Result<&mut Box<dyn Write>> {
        let writer = match (self.writer.take(), self.path) {
            (Some(writer), _) => writer,
            (None, Some(path)) => Box::new(File::create(path)?),
            (None, None) => Box::new(io::stdout().lock()),
        };
        Ok(self.writer.insert(writer))
    }
}

impl Write for Output<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer()?.flush()
    }
}
