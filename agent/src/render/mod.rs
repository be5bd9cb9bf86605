//! Turns records and answers into what people read: text, the terminal view, and pcapng files.

#![forbid(unsafe_code)]

pub mod audit;
pub mod explain;
mod finding;
pub mod output;
pub mod paint;
pub mod paths;
pub mod pcapng;
pub mod probe;
pub mod resolve;
pub mod status;
pub mod top;
pub mod trace;
