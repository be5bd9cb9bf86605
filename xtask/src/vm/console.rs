//! Carries the result out of the VM, whose console is its only way out.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use data_encoding::BASE64;
use flate2::{Compression, read::GzDecoder, write::GzEncoder};

use crate::{lab::failures, root};

const PASSED: &str = "The VM's scenarios passed.";
/// What stands before each line of the archive of the failed scenarios' logs and recordings.
const ARCHIVE: &str = "failures.tar.gz: ";

/// Prints the guest's result, with all that its failures have left.
pub fn report(has_passed: bool) -> Result<()> {
    if has_passed {
        println!("{PASSED}");
        return Ok(());
    }
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    archive.append_dir_all(".", root().join(failures::FOLDER))?;
    for chunk in archive.into_inner()?.finish()?.chunks(720) {
        println!("{ARCHIVE}{}", BASE64.encode(chunk));
    }
    Ok(())
}

/// Runs `qemu` and passes its console on. It fails unless the guest reports success.
pub fn follow(qemu: &mut Command) -> Result<()> {
    let mut child = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let console = BufReader::new(child.stdout.take().context("it has no output")?);
    let mut has_passed = false;
    let mut archive = Vec::new();
    for line in console.split(b'\n') {
        let line = String::from_utf8_lossy(&line?).trim_end().to_owned();
        has_passed |= line == PASSED;
        if let Some(chunk) = line.strip_prefix(ARCHIVE) {
            archive.extend(BASE64.decode(chunk.as_bytes())?);
        } else if !line.is_empty() && !line.contains('\x1b') {
            // The firmware's escape sequences would reset the terminal.
            println!("{line}");
        }
    }
    let status = child.wait()?;
    if !archive.is_empty() {
        tar::Archive::new(GzDecoder::new(&archive[..])).unpack(root().join(failures::FOLDER))?;
    }
    ensure!(status.success(), "QEMU ended with {status}");
    ensure!(has_passed, "the VM's scenarios failed");
    Ok(())
}
