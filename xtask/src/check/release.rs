//! Checks a release's files: their checksums, and that each static binary runs with nothing beside it.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{
    package::{archive, platform::Platform},
    process::{Run, as_root, command, find},
    setup::tools,
};

pub fn check(folder: &Path) -> Result<()> {
    command("sha256sum --check --quiet SHA256SUMS").current_dir(folder).run()?;
    archive::check(&folder.join(format!("{}.tar.gz", archive::name(Platform::native()))))?;
    Platform::linux().try_for_each(|platform| run_in_busybox(platform, folder))
}

/// Runs a binary in a root file system that has only busybox, and no network. A binary of another
/// architecture runs under QEMU's user mode.
fn run_in_busybox(platform: Platform, folder: &Path) -> Result<()> {
    let root = tempfile::tempdir()?;
    let root = root.path();
    fs::copy(find("busybox").context("no busybox")?, root.join("busybox"))?;
    fs::copy(folder.join(platform.binary()), root.join("whydns"))?;
    let mut program = "/whydns";
    if platform != Platform::native() {
        // Installing this package would register its emulators with this machine's kernel.
        let qemu = tools::unpacked("qemu-user-static")?;
        fs::copy(
            qemu.join(format!("usr/bin/qemu-{}-static", platform.machine)),
            root.join("qemu"),
        )?;
        program = "/qemu /whydns";
    }
    fs::create_dir(root.join("etc"))?;
    fs::write(root.join("etc/hosts"), "127.0.0.1 api.test\n")?;
    // A laptop's nsswitch.conf names plugins that a static program must leave alone.
    fs::write(root.join("etc/nsswitch.conf"), "hosts: mdns4 [UNAVAIL=return] files\n")?;
    // This root file system has no certificates, so the kubeconfig gives an empty list of its own.
    let cluster = json!({"server": "http://api.test:1", "certificate-authority-data": "Cg=="});
    let kubeconfig = json!({
        "current-context": "it", "contexts": [{"name": "it", "context": {"cluster": "it"}}],
        "clusters": [{"name": "it", "cluster": cluster}],
    });
    fs::write(root.join("kubeconfig"), kubeconfig.to_string())?;
    fs::write(root.join("one.pcap"), one_query()?)?;

    let script = format!(
        "/busybox ip link set lo up; {program} trace --read one.pcap; \
         {program} status --kubeconfig kubeconfig 2>&1; true"
    );
    let mut run = as_root();
    run.args(["unshare", "--net", "chroot"]).arg(root).args(["/busybox", "sh", "-c", &script]);
    let output = run.read()?;
    for expected in ["example.com", "1 query", "cannot reach the API server: Connection refused"] {
        ensure!(
            output.contains(expected),
            "{} did not print {expected}:\n{output}",
            platform.binary()
        );
    }
    println!("{} runs in a busybox root file system", platform.binary());
    Ok(())
}

/// A pcap file of raw IP with one query for example.com.
fn one_query() -> Result<Vec<u8>> {
    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x07example\x03com\0\0\x01\0\x01";
    let mut packet = Vec::new();
    let headers = etherparse::PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(4000, 53);
    headers.write(&mut packet, query)?;
    let length = packet.len() as u32;
    let file_header = [0xa1b2_c3d4, 0x0004_0002, 0, 0, 65535, 101];
    let packet_header = [1_700_000_000, 0, length, length];
    let words = file_header.into_iter().chain(packet_header);
    Ok(words.flat_map(u32::to_le_bytes).chain(packet).collect())
}
