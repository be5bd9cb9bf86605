//! The bytes of `trace --read`, and how far it has got.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

const CHUNK: usize = 128 << 10;
/// How long a pipe may be silent before the records that are due are printed.
const PAUSE: Duration = Duration::from_millis(50);
/// A file that is read sooner than this needs no progress.
const PROGRESS_AFTER: Duration = Duration::from_millis(500);

/// Reads on another thread, so that a silent pipe holds up neither output nor a signal.
pub struct Chunks<F> {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    current: io::Cursor<Vec<u8>>,
    /// Called with each chunk's size, or with `None` during silence. False ends the input.
    between: F,
}

impl<F> Chunks<F> {
    /// Reads the file at `path`, or else standard input.
    pub fn new(path: Option<PathBuf>, between: F) -> Self {
        let (sender, chunks) = mpsc::sync_channel(4);
        std::thread::spawn(move || {
            // Even opening can block, if it is a named pipe.
            let mut source: Box<dyn Read> = match path.map(File::open) {
                None => Box::new(io::stdin()),
                Some(Ok(file)) => Box::new(file),
                Some(Err(error)) => return drop(sender.send(Err(error))),
            };
            loop {
                let mut chunk = vec![0; CHUNK];
                let read = source.read(&mut chunk).inspect(|&len| chunk.truncate(len));
                if matches!(read, Ok(0)) || sender.send(read.map(|_| chunk)).is_err() {
                    break;
                }
            }
        });
        Self { chunks, current: io::Cursor::default(), between }
    }
}

impl<F: FnMut(Option<usize>) -> bool> Read for Chunks<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let len @ 1.. = self.current.read(buffer)? {
                return Ok(len);
            }
            let size = match self.chunks.recv_timeout(PAUSE) {
                Ok(chunk) => {
                    self.current = io::Cursor::new(chunk?);
                    Some(self.current.get_ref().len())
                }
                Err(mpsc::RecvTimeoutError::Timeout) => None,
                Err(mpsc::RecvTimeoutError::Disconnected) => return Ok(0),
            };
            if !(self.between)(size) {
                return Ok(0);
            }
        }
    }
}

/// A line on standard error that says how much has been read.
pub struct Progress {
    size: u64,
    read: u64,
    next: Instant,
    shown: bool,
}

impl Progress {
    pub fn new(size: u64) -> Self {
        Self { size, read: 0, next: Instant::now() + PROGRESS_AFTER, shown: false }
    }

    pub fn show(&mut self, more: Option<usize>) {
        self.read += more.unwrap_or(0) as u64;
        if more.is_none() || Instant::now() < self.next {
            return;
        }
        let share = (self.read * 100)
            .checked_div(self.size)
            .map(|share| format!(" ({share}%)"))
            .unwrap_or_default();
        let line = format!("read {} MiB{share}", self.read >> 20);
        if io::stderr().is_terminal() {
            // The cursor goes back to the start, so that a record simply overwrites the line.
            eprint!("{line}\r");
            self.shown = true;
            self.next = Instant::now() + Duration::from_millis(200);
        } else if self.size > 0 {
            tracing::info!("{line}");
            self.next = Instant::now() + Duration::from_secs(5);
        }
    }

    pub fn clear(&self) {
        if self.shown {
            eprint!("\x1b[K");
        }
    }
}
