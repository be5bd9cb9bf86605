//! Captures live traffic. It loads the kernel programs, keeps them attached as interfaces come and
//! go, drains the ring into the engine, and counts what was lost.
//!
//! [`Capture::start`] runs all of that on a thread of its own, and gives a [`Control`] to reach it.

mod blind;
mod btf;
mod clsact;
mod control;
pub mod drops;
mod gather;
mod hooks;
mod inner;
mod interfaces;
mod kernel;
mod leftovers;
mod memory;
mod netlink;
mod pace;
mod places;
mod pods;
mod privileges;
mod programs;
pub mod recorder;
mod ring;
mod routes;
mod run;
mod sends;
mod spill;
mod throttle;
mod topology;
mod watched;

pub use control::{Control, Running};
pub use leftovers::remove_leftovers;
pub use routes::KernelRoutes;
pub use run::{Capture, now};
