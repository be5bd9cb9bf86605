//! whydns follows each DNS query through a Kubernetes node and says where it ended, and why.
//!
//! ```text
//! ebpf ──ring buffer──▶ capture ──▶ wire ──▶ correlate ──▶ diagnose ──▶ report
//!                          ▲                                  ▲
//!                        replay                     facts (node, cluster)
//! ```
//!
//! Start with `engine::Engine`, which is fed sightings and time and does no I/O, and
//! `capture::Capture`, which feeds it from the kernel. The modules are not a public API; the
//! commands are.

mod cli;
mod client;
mod daemon;
#[cfg(all(target_os = "linux", any(test, feature = "fuzz")))]
pub mod fuzz;
mod protocol;
mod render;
mod replay;

pub use cli::main;

const VERSION: &str = env!("CARGO_PKG_VERSION");
