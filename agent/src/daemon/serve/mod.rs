//! The agent's HTTP side. It serves metrics and health to anyone, and records to authorised
//! readers.

#![forbid(unsafe_code)]

pub mod auth;
mod history;
pub mod http;
pub mod probes;
pub mod readers;
mod sessions;
#[cfg(test)]
mod tests;
