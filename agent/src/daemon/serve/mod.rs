//! What the agent serves over HTTP: metrics and health to anyone, records to authorised readers.

#![forbid(unsafe_code)]

pub mod auth;
pub mod http;
pub mod probes;
pub mod readers;
mod sessions;
