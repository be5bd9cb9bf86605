pub mod file;
pub mod input;
