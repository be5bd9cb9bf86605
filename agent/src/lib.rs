//! whydns follows each DNS query through a Kubernetes node and says where it ended, and why.
//!
//! The diagnosis itself is the crate `whydns-core`, which does no I/O. This crate connects it to
//! the world:
//!
//! ```text
//! kernel ──▶ daemon ──┐                 ┌──▶ daemon ══ protocol ══▶ client ──▶ render
//!                     ├─▶ whydns-core ──┤
//!   file ──▶ replay ──┘                 └────────────────────────────────────▶ render
//! ```
//!
//! `cli` parses the arguments and wires those parts together. The modules are not a public API; the
//! commands are.

mod cli;
mod client;
mod daemon;
#[cfg(all(target_os = "linux", any(test, feature = "fuzz")))]
pub mod fuzz;
mod protocol;
mod render;
mod replay;
#[cfg(all(target_os = "linux", test))]
mod tests;

pub use cli::main;

const VERSION: &str = env!("CARGO_PKG_VERSION");
