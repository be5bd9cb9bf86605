//! Turns records and answers into what people read: text, the terminal view, the page of a report, and pcapng files.

#![forbid(unsafe_code)]

pub mod audit;
pub mod explain;
mod finding;
pub mod names;
pub mod output;
pub mod page;
pub mod paint;
pub mod paths;
pub mod pcapng;
pub mod probe;
pub mod resolve;
pub mod status;
mod table;
pub mod top;
pub mod trace;

use std::{fs::File, io, os::unix::fs::OpenOptionsExt, path::Path};

/// Creates a file that only its owner may read, because the names in it can be sensitive.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}
