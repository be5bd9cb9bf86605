//! What the agent serves over HTTP.

#![forbid(unsafe_code)]

pub mod http;
pub mod probes;
