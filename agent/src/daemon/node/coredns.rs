//! Finds the Corefile of a running CoreDNS, and the files that it refers to, as that process sees them.

use std::{
    fs,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use whydns_core::model::corefile::Files;

use super::{
    namespaces::Namespace,
    pod::{find_inside, read_up_to},
};

/// The most that is read of one file, which is the most that a ConfigMap holds, and the most files of one glob.
const MAX_FILE: u64 = 1 << 20;
const MAX_MATCHES: usize = 64;

pub struct CorednsFiles {
    pub pid: u32,
    pub corefile: String,
    folder: PathBuf,
}

impl CorednsFiles {
    /// Those of the first process in `namespace` that was given a Corefile with `-conf`.
    pub fn find(namespace: &Namespace) -> Option<Self> {
        namespace.processes().find_map(|pid| {
            let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok()?;
            let path = line
                .split(['\0', '='])
                .skip_while(|word| !matches!(*word, "-conf" | "--conf"))
                .nth(1)?;
            let (corefile, _) = read_up_to(pid, path, MAX_FILE)?;
            Some(Self { pid, corefile, folder: Path::new(path).parent()?.into() })
        })
    }

    /// The paths that `pattern` matches. Only its last part can have wildcards.
    fn matches(&self, pattern: &str) -> Option<Vec<PathBuf>> {
        let pattern = self.folder.join(pattern);
        let (folder, last) = pattern.parent().zip(pattern.file_name()?.to_str())?;
        let glob = wildmatch::WildMatch::new(last);
        let opened = find_inside(self.pid, folder.to_str()?)?;
        let entries = fs::read_dir(format!("/proc/self/fd/{}", opened.as_raw_fd())).ok()?;
        let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
        let mut paths: Vec<_> = names
            .filter(|name| glob.matches(name))
            .take(MAX_MATCHES)
            .map(|name| folder.join(name))
            .collect();
        paths.sort();
        Some(paths)
    }
}

impl Files for CorednsFiles {
    fn read(&self, pattern: &str) -> Vec<(String, String)> {
        let read = |path: PathBuf| {
            Some((path.to_str()?.to_owned(), read_up_to(self.pid, path.to_str()?, MAX_FILE)?.0))
        };
        self.matches(pattern).unwrap_or_default().into_iter().filter_map(read).collect()
    }
}
