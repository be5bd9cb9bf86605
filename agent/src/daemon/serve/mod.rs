//! The agent's HTTP side. It serves metrics and health to anyone, and records to authorised
//! readers.

#![forbid(unsafe_code)]

pub mod auth;
pub mod http;
pub mod probes;
pub mod readers;
mod sessions;
