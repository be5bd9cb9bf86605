//! whydns follows each DNS query through a Kubernetes node and says where it ended, and why.
//!
//! The logic is in `whydns-core` and `whydns-diagnose`, which do no I/O. This crate connects them to
//! the world:
//!
//! ```text
//! kernel ──▶ daemon ══ api ══▶ gather ──▶ Evidence ──▶ diagnose ──▶ render
//!                                ▲           ▲
//!    Kubernetes, Prometheus, AWS ┘           └ saved, replay
//! ```
//!
//! `cli` parses the arguments and wires those parts together. The modules are not a public API; the
//! commands are.

#![cfg_attr(
    not(target_os = "linux"),
    allow(dead_code, unused_imports, reason = "the agent, which uses these, is only for Linux")
)]

mod api;
mod cli;
mod daemon;
mod flags;
#[cfg(all(target_os = "linux", any(test, feature = "fuzz")))]
pub mod fuzz;
mod gather;
mod kubernetes;
mod render;
mod replay;
mod saved;
#[cfg(all(target_os = "linux", test))]
mod tests;

pub use cli::main;

const VERSION: &str = env!("CARGO_PKG_VERSION");
