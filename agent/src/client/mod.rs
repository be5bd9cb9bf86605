pub mod aws;
pub mod fleet;
pub mod remote;
