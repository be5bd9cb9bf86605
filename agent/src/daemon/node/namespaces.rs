//! Finds network namespaces, and visits them. None is ever held open, since that would keep a
//! deleted pod's interfaces alive.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::MetadataExt,
    path::PathBuf,
};

use nix::sched::{CloneFlags, setns};

/// The most processes that are remembered for each namespace.
const MAX_PROCESSES: usize = 8;
/// Where container runtimes mount namespaces. With CRI-O that is all there is of a pod until its first
/// container starts. From a container, the node's folder is reached through its first process.
const MOUNTS: [&str; 3] = ["/proc/1/root/run/netns", "/run/netns", "/run/docker/netns"];

/// A network namespace, with the paths by which it could be opened when it was last scanned.
#[derive(Clone, Debug, Default)]
pub struct Namespace {
    pub inode: u32,
    /// The IDs of its oldest processes.
    pids: Vec<u32>,
    /// Where a container runtime has mounted it, if anywhere.
    mount: Option<PathBuf>,
}

/// Returns the path of a process's network namespace.
fn of_process(pid: u32) -> PathBuf {
    format!("/proc/{pid}/ns/net").into()
}

fn inode(path: &std::path::Path) -> Option<u32> {
    fs::metadata(path).ok()?.ino().try_into().ok()
}

/// Returns the inode of this process's own namespace, which is the node's.
pub fn own() -> io::Result<u32> {
    Ok(fs::metadata("/proc/self/ns/net")?.ino() as u32)
}

/// Whether a process is in the node's own namespace.
pub fn is_in_own(pid: u32) -> bool {
    own().is_ok_and(|own| inode(&of_process(pid)) == Some(own))
}

fn entries(folder: &str) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

/// Lists the ID of every visible process, from the lowest to the highest.
pub fn all_processes() -> impl Iterator<Item = u32> {
    entries("/proc").filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Finds every namespace that has a visible process or is mounted in a usual place, by its inode.
pub fn scan() -> BTreeMap<u32, Namespace> {
    let mut all = BTreeMap::new();
    for pid in all_processes() {
        if let Some(inode) = inode(&of_process(pid)) {
            let pids =
                &mut all.entry(inode).or_insert(Namespace { inode, ..Namespace::default() }).pids;
            pids.extend((pids.len() < MAX_PROCESSES).then_some(pid));
        }
    }
    for path in MOUNTS.into_iter().flat_map(entries).map(|entry| entry.path()) {
        if let Some(inode) = inode(&path) {
            all.entry(inode).or_insert(Namespace { inode, ..Namespace::default() }).mount =
                Some(path);
        }
    }
    all
}

impl Namespace {
    /// The namespace with this inode, as it is reached through those of `pids` that are in it.
    pub fn with(inode: u32, pids: impl IntoIterator<Item = u32>) -> Self {
        let members = pids.into_iter().filter(|&pid| self::inode(&of_process(pid)) == Some(inode));
        Self { inode, pids: members.take(MAX_PROCESSES).collect(), mount: None }
    }

    /// Lists those of the remembered processes that are still in the namespace.
    pub fn processes(&self) -> impl Iterator<Item = u32> {
        self.pids.iter().copied().filter(|&pid| inode(&of_process(pid)) == Some(self.inode))
    }

    /// Opens the namespace through its mount or one of its processes.
    pub fn open(&self) -> io::Result<File> {
        let paths = self.mount.clone().into_iter().chain(self.pids.iter().copied().map(of_process));
        let mut files = paths.filter_map(|path| File::open(path).ok());
        // A process may have moved to another namespace, or its ID may have been used again.
        let is_this_namespace = |file: &File| {
            file.metadata().is_ok_and(|metadata| metadata.ino() == u64::from(self.inode))
        };
        files
            .find(is_this_namespace)
            .ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, "its processes have gone"))
    }

    /// Runs `work` on a new thread inside the namespace. The thread ends when `work` does.
    pub fn visit<T: Send>(&self, work: impl FnOnce() -> T + Send) -> io::Result<T> {
        let file = self.open()?;
        std::thread::scope(|scope| {
            // A probe's records have this thread's name as their process.
            let visitor =
                std::thread::Builder::new().name("whydns".into()).spawn_scoped(scope, || {
                    setns(&file, CloneFlags::CLONE_NEWNET)?;
                    Ok(work())
                })?;
            visitor.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }
}
