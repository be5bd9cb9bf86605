//! The test binary by which nextest lists and runs the lab's scenarios. They are part of xtask, so it
//! only hands over to that.

use std::{env, io, os::unix::process::CommandExt, process::Command};

fn main() -> io::Result<()> {
    let mut xtask = Command::new(env!("CARGO_BIN_EXE_xtask"));
    Err(xtask.args(["scenarios", "--"]).args(env::args_os().skip(1)).exec())
}
