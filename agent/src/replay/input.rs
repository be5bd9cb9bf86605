//! Reads the input of `trace --read`, and shows how much of it has been read.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::PathBuf,
    sync::mpsc,
    time::{Duration, Instant},
};

/// The most bytes that are read at a time.
const CHUNK: usize = 128 << 10;
/// How long a pipe may be silent before the records that are due are printed.
const PAUSE: Duration = Duration::from_millis(50);
/// How long reading must take before progress is shown.
const PROGRESS_AFTER: Duration = Duration::from_millis(500);

/// A reader that gets its bytes in chunks from another thread, so that a silent pipe delays neither
/// the output nor the response to a signal.
pub struct Chunks<F> {
    chunks: mpsc::Receiver<io::Result<Vec<u8>>>,
    /// The chunk that is being read.
    current: io::Cursor<Vec<u8>>,
    /// Called with the size of each new chunk, or with `None` after each [`PAUSE`] of silence. If
    /// it returns false, the input ends.
    between: F,
}

impl<F> Chunks<F> {
    /// Reads the file at `path`, or else standard input.
    pub fn new(path: Option<PathBuf>, between: F) -> Self {
        let (sender, chunks) = mpsc::sync_channel(4);
        std::thread::spawn(move || {
            // The file is opened on this thread too, because opening a named pipe can block.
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
    /// The length of the input in bytes, or zero if it is unknown.
    size: u64,
    /// The number of bytes that have been read.
    read: u64,
    /// The earliest time at which the line is shown again.
    next: Instant,
    /// Whether the line has been drawn on a terminal, and so needs clearing.
    shown: bool,
}

impl Progress {
    pub fn new(size: u64) -> Self {
        Self { size, read: 0, next: Instant::now() + PROGRESS_AFTER, shown: false }
    }

    /// Counts `more` bytes as read, and shows the progress if that is due. Without a terminal it is
    /// logged instead, less often and only if the size is known.
    pub fn show(&mut self, more: Option<usize>) {
        self.read += more.unwrap_or(0) as u64;
        if more.is_none() || Instant::now() < self.next {
            return;
        }
        let percent = (self.read * 100).checked_div(self.size);
        let share = percent.map(|percent| format!(" ({percent}%)")).unwrap_or_default();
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

    /// Erases the line from the terminal.
    pub fn clear(&self) {
        if self.shown {
            eprint!("\x1b[K");
        }
    }
}
