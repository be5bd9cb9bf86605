//! Writes a trace or an answer to standard output, and a trace's packets to a pcapng file.

use std::{
    io::{self, BufWriter, Stdout, Write},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, Result};

use super::{paint::Paint, pcapng::Pcapng, trace::Printer};
use crate::api::{stream::Record, subscriber::RecordWriter};

const CANNOT_PRINT: &str = "cannot write to standard output";
const CANNOT_SAVE: &str = "cannot write the pcapng file";

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Wide,
    Json,
}

/// A trace's pcapng file, if it has one. It is shared so that it can be completed while the thread
/// that prints is stuck on a stalled reader.
#[derive(Clone)]
pub struct SharedPcapng(Arc<Mutex<Option<Pcapng>>>);

impl SharedPcapng {
    fn lock(&self) -> MutexGuard<'_, Option<Pcapng>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn with(&self, write: impl FnOnce(&mut Pcapng) -> Result<()>) -> Result<()> {
        self.lock().as_mut().map_or(Ok(()), write).context(CANNOT_SAVE)
    }

    /// Completes the file, unless that has been done already.
    pub fn finish(&self) -> Result<()> {
        self.lock().take().map_or(Ok(()), Pcapng::finish).context(CANNOT_SAVE)
    }
}

/// The destination of a trace. After its first failure it writes nothing, and keeps that failure.
pub struct Output {
    stdout: BufWriter<Stdout>,
    /// This is `None` if the output is JSON.
    printer: Option<Printer>,
    pcapng: SharedPcapng,
    saves_packets: bool,
    failure: Option<anyhow::Error>,
}

impl Output {
    pub fn new(format: Format, pcap: Option<&Path>) -> Result<Self> {
        Ok(Self {
            stdout: BufWriter::with_capacity(64 << 10, io::stdout()),
            printer: (format != Format::Json)
                .then(|| Printer::new(Paint::for_stdout(format == Format::Wide))),
            pcapng: SharedPcapng(Arc::new(Mutex::new(pcap.map(Pcapng::create).transpose()?))),
            saves_packets: pcap.is_some(),
            failure: None,
        })
    }

    /// Has each row of text say which node it is from.
    pub fn show_nodes(&mut self) {
        self.printer.iter_mut().for_each(|printer| printer.shows_nodes = true);
    }

    pub fn pcapng(&self) -> SharedPcapng {
        self.pcapng.clone()
    }

    fn attempt(&mut self, write: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none() {
            self.failure = write(self).err();
        }
    }

    /// Writes records that are whole lines of JSON already.
    pub fn write_lines(&mut self, lines: &[u8]) {
        if self.printer.is_none() && !self.saves_packets {
            self.attempt(|this| this.stdout.write_all(lines).context(CANNOT_PRINT));
        } else {
            Record::parse_lines(lines).for_each(|record| self.write(record));
        }
    }

    /// Completes the output, and returns the first failure, unless that was a closed pipe.
    pub fn close(mut self) -> Result<()> {
        self.flush();
        self.pcapng.finish()?;
        self.failure.filter(|error| !is_closed_pipe(error)).map_or(Ok(()), Err)
    }
}

impl RecordWriter for Output {
    fn write(&mut self, mut record: Record) {
        self.attempt(|this| {
            if let Record::Query(query) = &mut record
                && this.saves_packets
            {
                this.pcapng.with(|pcapng| pcapng.add(query))?;
                query.packets.clear();
            }
            let written = match &mut this.printer {
                Some(printer) => printer.write(&mut this.stdout, &record),
                None => record.write_line(&mut this.stdout),
            };
            written.context(CANNOT_PRINT)
        });
    }

    fn flush(&mut self) {
        self.attempt(|this| this.stdout.flush().context(CANNOT_PRINT));
        self.attempt(|this| this.pcapng.with(Pcapng::flush));
    }

    fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.close()
    }
}

/// Writes an answer to standard output.
pub fn print(answer: &[u8]) -> Result<()> {
    // A reader that has left must not turn a fault's exit status into success.
    match io::stdout().write_all(answer) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Rewrites `text` so that it replaces what the terminal shows, in place and without scrolling.
pub fn redrawn(text: &[u8], rows: usize) -> String {
    let text = String::from_utf8_lossy(text);
    let mut lines: Vec<_> = text.lines().collect();
    let room = rows.saturating_sub(1).max(2);
    if lines.len() > room {
        lines.truncate(room - 1);
        lines.push("(there is more than fits)");
    }
    format!("\x1b[H{}\x1b[K\n\x1b[J", lines.join("\x1b[K\n"))
}

/// Whether the reader has simply stopped reading, as `head` does.
pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
