pub mod build;
pub mod rig;
