//! Fetches one of Debian's kernels, and packs the initramfs that the VM boots from.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{
    package::install,
    process::{Run, command, find},
    setup::{ebpf, tools},
};

/// The programs that scenarios can run in the VM.
const PROGRAMS: [&str; 15] = [
    "ipvsadm",
    "sysctl",
    "dnsperf",
    "tcpdump",
    "ip",
    "tc",
    "nft",
    "dig",
    "getent",
    "unshare",
    "sleep",
    "coredns",
    "musl-resolve",
    "conntrack",
    "busybox",
];
/// The parts of the kernel's modules that the lab can need.
const MODULES: &str = "net lib crypto drivers/net/veth.ko* drivers/net/vxlan drivers/net/dummy.ko*";

/// Downloads and unpacks the newest kernel of `series`, unless one is cached. Returns its folder
/// and its release.
pub fn fetch(series: &str) -> Result<(PathBuf, String)> {
    let folder = tools::cache().join(format!("linux-{series}"));
    if !folder.exists() {
        tools::apt_update();
        let names = command(&format!("apt-cache pkgnames linux-image-{series}.")).read()?;
        let numbers = |name: &&str| {
            name.split(['.', '-']).filter_map(|part| part.parse::<u32>().ok()).collect::<Vec<_>>()
        };
        let package = names
            .lines()
            .filter(|name| name.ends_with("-cloud-amd64-unsigned"))
            .max_by_key(numbers);
        let package = package.with_context(|| {
            format!("apt has no Linux {series} cloud kernel; Debian 12's sources do")
        })?;
        eprintln!("Unpacking {package} into {}", folder.display());
        tools::unpack(package, &folder)?;
    }
    let release = fs::read_dir(folder.join("lib/modules"))?
        .next()
        .context("the kernel package has no modules")??
        .file_name();
    Ok((folder, release.to_string_lossy().into_owned()))
}

/// Packs the lab's programs and the kernel's modules in `folder`, and returns the archive's path.
pub fn initramfs(folder: &Path, whydns: &Path, kernel: &Path, release: &str) -> Result<PathBuf> {
    let root = folder.join("root");
    let modules = Path::new("lib/modules").join(release).join("kernel");
    for name in ["proc", "sys", "dev", "run", "tmp", "etc", "sbin"]
        .map(Path::new)
        .into_iter()
        .chain([&*modules])
    {
        fs::create_dir_all(root.join(name))?;
    }
    for program in PROGRAMS {
        let source = find(program).with_context(|| format!("no {program}"))?;
        install(&source, &root, &format!("bin/{program}"))?;
    }
    install(whydns, &root, "bin/whydns")?;
    install(&env::current_exe()?, &root, "bin/xtask")?;
    fs::copy(ebpf::built("lab-cni"), root.join("bin/lab-cni"))?;
    // The kernel runs this to load a module when something first needs it.
    symlink("/bin/busybox", root.join("sbin/modprobe"))?;
    fs::write(root.join("etc/resolv.conf"), "")?;
    // tcpdump gives up root for a user of its own.
    fs::write(root.join("etc/passwd"), "tcpdump:x:100:100::/:/bin/false\n")?;
    command(&format!("sh -c 'cp --recursive --parents {MODULES} \"$0\"'"))
        .arg(root.join(&modules))
        .current_dir(kernel.join(&modules))
        .run()?;
    command("depmod --basedir").arg(&root).arg(release).env("PATH", tools::path()).read()?;
    command("sh -c 'find . | cpio --create --format=newc --owner=0:0 --quiet > ../initramfs'")
        .current_dir(&root)
        .run()?;
    Ok(folder.join("initramfs"))
}
