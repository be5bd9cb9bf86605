//! Makes and removes the kubelets' cgroups. They are the only thing that a cluster makes outside
//! its sandbox.

use std::{
    fs,
    path::{Path, PathBuf},
};

const TOP: &str = "/sys/fs/cgroup";

/// Returns the single hierarchy of cgroup v2, or every hierarchy of cgroup v1.
fn hierarchies() -> Vec<PathBuf> {
    if Path::new(TOP).join("cgroup.controllers").exists() {
        return vec![TOP.into()];
    }
    subfolders(Path::new(TOP)).map(|folder| folder.path()).collect()
}

/// Lists the folders in `folder`, leaving out links to folders. An unreadable folder has none.
fn subfolders(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
}

/// Makes the cgroup `name`, which has no slash, in every hierarchy.
pub fn create(name: &str) {
    for hierarchy in hierarchies() {
        let folder = hierarchy.join(name);
        fs::create_dir_all(&folder)
            .unwrap_or_else(|error| panic!("cannot make {}: {error}", folder.display()));
        // A new v1 cpuset has no CPUs or memory nodes, so it is given its parent's.
        for file in ["cpuset.cpus", "cpuset.mems"] {
            let _ = fs::read(hierarchy.join(file))
                .and_then(|value| fs::write(folder.join(file), value));
        }
    }
}

/// Removes the cgroups whose names start with `prefix`, and says whether none is left.
pub fn remove(prefix: &str) -> bool {
    fn remove_tree(folder: &Path) -> bool {
        for child in subfolders(folder) {
            remove_tree(&child.path());
        }
        fs::remove_dir(folder).is_ok()
    }
    let mut none_left = true;
    for cgroup in hierarchies().iter().flat_map(|hierarchy| subfolders(hierarchy)) {
        if cgroup.file_name().to_string_lossy().starts_with(prefix) {
            none_left &= remove_tree(&cgroup.path());
        }
    }
    none_left
}
