//! A node on a virtual clock, for tests that need no root.
//!
//! Most tests are a [`scenario`], which is plain data. A test that needs to place single packets
//! drives a [`rig`] itself, with packets from [`build`].

pub mod build;
pub mod given;
pub mod rig;
pub mod scenario;
pub mod traffic;
